"""Which files are served where graphs, handlers, pipelines and tabular models lie together."""

import logging
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from modelpool.runtime.core.errors import quote
from modelpool.runtime.engines.tabular.files import is_pickle, is_table_model
from modelpool.runtime.pipeline.definition import is_a_pipeline
from modelpool.runtime.sources.handler_code import is_a_model
from modelpool.runtime.sources.manifest import ModelFile, fold
from modelpool.runtime.sources.places import PUSHED

logger = logging.getLogger(__name__)


def is_made_of_steps(path: Path) -> bool:
    return is_a_model(path) or is_a_pipeline(path)


def merged(graphs: list[ModelFile], steps: list[ModelFile], tables: list[ModelFile]) -> list[ModelFile]:
    """Scalers, labels and other servers' handlers often lie beside graphs, and never change how those are served."""
    steps = [file for file in steps if is_made_of_steps(file.path)]
    # A handler that is a whole model opens the files beside it itself.
    own = {file.path.parent for file in steps if file.kind == "python"}
    tables = [file for file in tables if is_table_model(file.path) and file.path.parent not in own]
    ranked = [*sorted(tables, key=lambda one: not is_pickle(one.path)), *steps]
    others = [*{(fold(file.name), file.version): file for file in ranked}.values()]
    if not graphs:
        return others
    names, versions, served = {fold(one.name) for one in graphs}, {(one.home, one.version) for one in graphs}, []
    beside = {file.path.parent for file in graphs}
    placed_by_hand = {file.home for file in graphs if not _was_pushed(file)}
    for file in (replace(file, is_exact=False) for file in others if not file.hint):
        if fold(file.name) in names:
            if not file.folder or (file.home, file.version) in versions:
                served += [replace(file, is_exact=True)] if _goes_before_pushes(file, graphs) else []
            elif _was_pushed(file) or file.home not in placed_by_hand:
                served.append(replace(file, is_exact=True))
            else:
                here = quote(str(file.path.relative_to(file.home.parent)))
                served.append(replace(file, hint=f"{here} is not served while the model has versions that are graphs"))
        elif file.kind != "model":
            served += [file] if file.path.parent not in beside else []
        elif file.home != file.path or file.settings or not is_pickle(file.path):
            served.append(file)
        else:
            _mention_stray(file.path)
    return graphs + served


def _was_pushed(file: ModelFile) -> bool:
    return file.folder is not None and (file.folder / PUSHED).exists()


def _goes_before_pushes(file: ModelFile, graphs: list[ModelFile]) -> bool:
    """Whether it lies in a model's own folder, as version 1, and graphs came only by later pushes."""
    same_name = [one for one in graphs if fold(one.name) == fold(file.name)]
    return not file.folder and all(one.home == file.home and one.version > 1 and _was_pushed(one) for one in same_name)


@lru_cache(maxsize=1024)
def _mention_stray(path: Path) -> None:
    logger.info(
        "%s is not served, since it lies among graphs; add %s to serve it", quote(path.name), quote(f"{path.stem}.toml")
    )
