"""Whether a version that has changed on disk may take over from the one before."""

from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.warmup import only_nan
from modelpool.runtime.core.errors import InvalidInputError, LoadError, ModelpoolError, quote
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.sources.manifest import Manifest

# A tokenizer.json holds all that the first three do.
_SPARE_DESCRIPTIONS = ("vocab.txt", "special_tokens_map.json", "added_tokens.json", "export.json")
_form = attrgetter("name", "dtype", "shape", "optional")


class LastLoad(NamedTuple):
    stored: StoredVersion
    info: ModelInfo


def missing_files(new: StoredVersion, last: LastLoad) -> LoadError | None:
    """A file that is missing, or is still being copied, must not turn a model into a lesser one."""
    now, old = new.manifest, last.stored.manifest
    if new.number == last.stored.number:
        gone = (
            path for path in (*old.descriptions, *old.handler_files) if path not in now.stamps and not path.exists()
        )
        lost = [path.name for path in gone] + [old.main.name] * (old.main != now.main)
    else:
        lost = sorted(_description_names(old) - _description_names(now) - {*_SPARE_DESCRIPTIONS})
        lost += [old.handler.name] if old.handler and not now.handler else []
    if old.settings and not now.settings and new.settings != last.stored.settings:
        lost.append(old.settings.name)
    return _held(lost, last) if lost else None


def missing_abilities(new: ModelInfo, last: LastLoad) -> LoadError | None:
    """A file that is only half there may load, but with less in it."""
    old = last.info
    lost = [f"the handler's `{name}`" for name in old.handler if name not in new.handler]
    if "task" in old.decided and "task" not in new.decided:
        lost.append(f"the task {old.decided['task']['value']}" + f" ({new.task_refusal})" * bool(new.task_refusal))
    return _held(lost, last) if lost else None


def _description_names(manifest: Manifest) -> set[str]:
    top = min((path.parent for path in manifest.descriptions), default=Path())
    return {str(path.relative_to(top)) for path in manifest.descriptions}


def _held(lost: list[str], last: LastLoad) -> LoadError:
    return LoadError(
        f"it is held, since it lacks {', '.join(dict.fromkeys(lost))}, which version {last.stored.number} was "
        f"loaded with; if that is meant, POST /models/{last.stored.name}/load"
    )


def check_successor(pool: Pool, old: ModelInfo) -> None:
    """The new version must run and give numbers on the old one's example, unless its own shows that it works."""
    method, example = pool.info.bare, old.examples.get(old.bare.name)
    has_run = method.name in pool.info.examples
    if example is None or (has_run and not pool.info.only_nan):
        return
    try:
        inputs = conform_all(method, example)
    except InvalidInputError:
        return
    try:
        with pool.program.predictor() as predictor:
            answer = predictor.run_validated(method.name, inputs, method.output_names)
    except ModelpoolError as error:
        takes_the_same = {*map(_form, method.inputs)} == {*map(_form, old.bare.inputs)}
        if not has_run and takes_the_same:
            raise LoadError(f"the trial run failed on inputs that the version before takes: {error}") from error
        return
    lost = only_nan(answer) - old.only_nan
    if lost and (not old.only_nan or lost & old.bare.outputs_by_name.keys()):
        raise LoadError(
            f"in the trial run, output {quote(min(lost))} is only NaN or infinity, where the last version gives numbers"
        )
