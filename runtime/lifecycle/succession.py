"""Whether a new version may take over from the one before."""

from modelpool.runtime.batching.warmup import only_nan
from modelpool.runtime.core.errors import InvalidInputError, LoadError, ModelpoolError, quote
from modelpool.runtime.core.servable import Trial
from modelpool.runtime.core.specs import MethodSpec, TensorSpec
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.library.program import Program


def check_successor(program: Program, new: Trial, old: Trial) -> None:
    """The new version must run and give numbers on the old one's sample, unless its own shows that it works."""
    method, before = new.method, old.method
    if old.sample is None or (new.sample is not None and not new.only_nan):
        return
    try:
        inputs = conform_all(method, old.sample)
    except InvalidInputError:
        return
    try:
        with program.predictor() as predictor:
            answer = predictor.run_validated(method.name, inputs, method.output_names)
    except ModelpoolError as error:
        if new.sample is None and changed_inputs(method, before) is None:
            raise LoadError(f"the trial run failed on inputs that the version before takes: {error}") from error
        return
    lost = only_nan(answer) - old.only_nan
    if lost and (not old.only_nan or lost & before.outputs_by_name.keys()):
        raise LoadError(
            f"in the trial run, output {quote(min(lost))} is only NaN or infinity, where the last version gives numbers"
        )


def changed_inputs(new: MethodSpec, old: MethodSpec) -> str | None:
    """What a caller of the old version may now get wrong."""
    now, before = (", ".join(sorted(map(_described, method.inputs))) for method in (new, old))
    return None if now == before else f"it takes {now}, where the version before took {before}"


def _described(spec: TensorSpec) -> str:
    shape = "of any shape" if spec.shape is None else list(spec.shape)
    return f"{quote(spec.name)} {spec.dtype} {shape}{' (optional)' if spec.optional else ''}"
