"""Whether a version that has changed on disk may take over from the one before."""

from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.warmup import only_nan
from modelpool.runtime.core.errors import InvalidInputError, LoadError, ModelpoolError, quote
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.sources.handler_code import names_mentioned_by
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.places import HANDLER

# A tokenizer.json holds all that the first three do.
_SPARE_DESCRIPTIONS = ("vocab.txt", "special_tokens_map.json", "added_tokens.json", "export.json")
_form = attrgetter("name", "dtype", "shape", "optional")


class LastLoad(NamedTuple):
    stored: StoredVersion
    info: ModelInfo


def missing_files(new: StoredVersion, last: LastLoad, is_meant: bool) -> LoadError | None:
    """A file that is missing, or is still being copied, must not turn a model into a lesser one.

    A version that `is_meant` to differ may lack anything of its own, but nothing that all versions shared.
    """
    now, old = new.manifest, last.stored.manifest
    is_the_same = (new.number, new.folder) == (last.stored.number, last.stored.folder)
    has_own_handler = old.handler is not None and old.handler.parent == last.stored.folder
    watched = (*old.descriptions, *old.handler_files) if is_the_same else () if has_own_handler else old.handler_files
    if old.requirements and (is_the_same or old.requirements.parent != last.stored.folder):
        watched = (*watched, old.requirements)
    lost = [path.name for path in watched if path not in now.stamps and not path.exists()]
    if is_the_same and old.main not in now.stamps:
        lost.append(old.main.name)
    elif not is_the_same:
        lost = [name for name in lost if name != old.main.name]  # a model in its own folder may move to a version's
    if not is_the_same and not is_meant:
        lost += sorted(_description_names(old) - _description_names(now) - {*_SPARE_DESCRIPTIONS})
        if has_own_handler:
            lost += _lacking_handler_files(new, old)
    if old.settings and not now.settings and new.settings != last.stored.settings:
        lost.append(old.settings.name)
    return _held(lost, last) if lost else None


def _lacking_handler_files(new: StoredVersion, old: Manifest) -> list[str]:
    """Its own handler, and those of the old handler's files that the new one's code names too."""
    if old.handler is None or (handler := new.manifest.handler) is None or handler.parent != new.folder:
        return [HANDLER]
    names = (path.relative_to(old.handler.parent) for path in old.handler_files)
    mentioned = names_mentioned_by(handler)
    return [
        str(name) for name in names if name.parts[0] in mentioned and handler.parent / name not in new.manifest.stamps
    ]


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
