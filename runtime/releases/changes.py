"""How a version's inputs and outputs differ from the default's, and whether that would harm its callers."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from modelpool.runtime.core.errors import quote
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.specs import MethodSpec, TensorSpec

_MEANINGS = ("task", "pooling", "normalize", "activation", "prompt")
"""The settings of a task that change what its outputs mean."""


class Change(NamedTuple):
    text: str
    breaks: bool = True
    """Whether a request that the default takes would fail, or an output would mean something else."""


def changes_between(old: ModelInfo, new: ModelInfo) -> list[Change]:
    answering = new.method(None, old.default.inputs_by_name.keys)
    changes = [*_of_method(old.default, answering)]
    for name in _MEANINGS if old.decided and new.decided else ():
        before, now = (info.decided.get(name, {}).get("value") for info in (old, new))
        changes += [Change(f"its {name} is {quote(now)}, and was {quote(before)}")] * (now != before)
    for name, method in old.methods.items():
        if name not in new.methods:
            changes.append(Change(f"the method {quote(name)} is gone"))
        elif (name, name) != (old.default.name, answering.name):
            own = _of_method(method, new.methods[name])
            changes += [Change(f"in the method {quote(name)}, {text}", breaks) for text, breaks in own]
    return changes + [
        Change(f"the method {quote(name)} is new", False) for name in new.methods if name not in old.methods
    ]


def _of_method(old: MethodSpec, new: MethodSpec) -> Iterator[Change]:
    before, now = old.inputs_by_name, new.inputs_by_name
    if new.keeps_state != old.keeps_state:
        yield Change("it needs a session" if new.keeps_state else "it no longer keeps state")
    if new.lists_results != old.lists_results:
        yield Change("it yields its results" if new.lists_results else "it no longer yields its results")
    for name in before | now:
        if name not in now:
            yield Change(f"the input {quote(name)} is gone")
        elif name not in before:
            is_optional = now[name].optional
            yield Change(f"the input {quote(name)} is new, and {_need(now[name])}", not is_optional)
        else:
            yield from _of_input(before[name], now[name])
    if before.keys() == now.keys() and [*before] != [*now]:  # a row without names is read in this order
        yield Change(_listed("the inputs", [*before], [*now]), bool(old.table_columns))

    if any(method.is_open_ended and not method.outputs for method in (old, new)):
        yield Change("the outputs can't be compared, since a handler has had no trial run", False)
        return
    before, now = old.outputs_by_name, new.outputs_by_name
    for name in before | now:
        if name in before and name in now:
            yield from _of_output(before[name], now[name], old.is_open_ended or new.is_open_ended)
        else:
            yield Change(f"the output {quote(name)} is {'gone' if name in before else 'new'}", name in before)


def _of_input(old: TensorSpec, new: TensorSpec) -> Iterator[Change]:
    name = f"the input {quote(old.name)}"
    if _described(old) != _described(new):
        fits = new.unused or (old.kind == new.kind and _takes_type(old, new) and _takes_shape(old, new))
        yield Change(f"{name} is {_described(new)}, and was {_described(old)}", not fits)
    if old.optional != new.optional:
        yield Change(f"{name} is now {_need(new)}", old.optional)
    if old.nullable != new.nullable:
        yield Change(f"{name} {'now' if new.nullable else 'no longer'} takes missing values", old.nullable)
    if old.schema != new.schema:
        yield Change(f"{name} has other rules or fields", new.schema is not None)
    if old.constant != new.constant:
        yield Change(
            f"{name} is fixed at {quote(new.constant)}, and was at {quote(old.constant)}", new.constant is not None
        )
    if old.columns != new.columns:
        yield Change(_listed(f"the columns of {name}", old.columns, new.columns), old.columns is not None)


def _of_output(old: TensorSpec, new: TensorSpec, from_one_run: bool) -> Iterator[Change]:
    """A handler's outputs are known only from one run, in which 0 may stand for a float, and [] for any list."""
    name = f"the output {quote(old.name)}"
    if old.classes != new.classes:
        yield Change(_listed(f"the classes of {name}", old.classes, new.classes), old.classes is not None)
    elif _described(old) != _described(new):
        sorts = {_sort_of(old), _sort_of(new)}
        is_alike = old.kind == new.kind and (len(sorts) == 1 or (from_one_run and sorts == {"int", "float"}))
        is_unknown = from_one_run and "json" in (old.kind, new.kind) and old.shape == new.shape == (-1,)
        fits = is_unknown or (is_alike and _may_be_equal(old.shape, new.shape))
        yield Change(f"{name} is {_described(new)}, and was {_described(old)}", not fits)


def _takes_type(old: TensorSpec, new: TensorSpec) -> bool:
    sorts = _sort_of(old), _sort_of(new)
    if sorts == ("int", "int"):
        return bool(np.can_cast(old.numpy_dtype, new.numpy_dtype))
    if sorts[1] == "float" and sorts[0] in ("int", "float"):
        return new.dtype != "float16" or old.dtype == new.dtype  # which ends at 65,504
    return old.dtype == new.dtype


def _takes_shape(old: TensorSpec, new: TensorSpec) -> bool:
    if old.shape is None or new.shape is None or len(old.shape) != len(new.shape):
        return new.shape is None
    axes = zip(_ranges(old), _ranges(new), strict=True)
    return all(now[0] <= before[0] and before[1] <= now[1] for before, now in axes)


def _ranges(spec: TensorSpec) -> Iterator[tuple[int, float]]:
    """The least and the greatest size of each axis."""
    for at, size in enumerate(spec.shape or ()):
        most = spec.max_shape[at] if spec.max_shape else -1
        yield (size, size) if size >= 0 else (0, most if most >= 0 else math.inf)


def _may_be_equal(old: Sequence[int] | None, new: Sequence[int] | None) -> bool:
    if old is None or new is None:
        return True
    return len(old) == len(new) and all(one == other or -1 in (one, other) for one, other in zip(old, new, strict=True))


def _sort_of(spec: TensorSpec) -> str:
    return next((sort for sort in ("float", "int") if sort in spec.dtype), spec.dtype)


def _need(spec: TensorSpec) -> str:
    return "optional" if spec.optional else "required"


def _described(spec: TensorSpec) -> str:
    shape = "of any shape" if spec.shape is None else list(spec.shape)
    bound = f" up to {list(spec.max_shape)}" if spec.max_shape else ""
    return f"{spec.dtype if spec.kind == 'tensor' else f'{spec.kind} of {spec.dtype}'} {shape}{bound}"


def _listed(what: str, old: Sequence[object] | None, new: Sequence[object] | None) -> str:
    """Long lists are quoted from their first difference, which a cut would otherwise hide."""
    if old is None or new is None:
        return f"{what} are no longer named" if new is None else f"{what} are now named {quote(new)}"
    pairs = enumerate(zip(old, new, strict=False))
    same = next((at for at, (one, other) in pairs if one != other), min(len(old), len(new)))
    start = same if same > 5 else 0
    order = " in another order:" if {*old} == {*new} else ""
    where = f"after the first {start}, " if start else ""
    return f"{where}{what} are{order} {quote(new[start:])}, and were {quote(old[start:])}"
