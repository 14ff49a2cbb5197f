"""Runs LightGBM's text files."""

from collections.abc import Collection, Mapping
from copy import copy
from pathlib import Path
from typing import Any

import lightgbm

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.engines.contract import LoadOptions, Model, Runner
from modelpool.runtime.engines.faults import loading
from modelpool.runtime.engines.mlflow import SECOND_PROBABILITY
from modelpool.runtime.engines.tabular.booster import BoosterModel, classified
from modelpool.runtime.engines.tabular.column import Column, unnamed_columns
from modelpool.runtime.engines.tabular.lightgbm_file import checked
from modelpool.runtime.engines.tabular.versions import check_written_by

_PROBABILITIES = ("binary", "multiclass", "multiclassova")


class _LightGbmModel(BoosterModel):
    """It runs in the server, since LightGBM lets go of Python's lock, and threads may share a booster."""

    shares_weights = bounded_cost = True

    def runner(self) -> Runner:
        return copy(self)  # what a run notes is each clone's own


def load(source: Path | bytes, options: LoadOptions, phases: Phases) -> Model:
    with phases("prepare"), loading("LightGBM"):
        content = source if isinstance(source, bytes) else source.read_bytes()
        text = checked(content.decode("utf-8-sig").replace("\r\n", "\n"))
        check_written_by("lightgbm", text.partition("\nversion=v")[2].partition("\n")[0], lightgbm.__version__)
        booster = lightgbm.Booster(model_str=text)
    marked = [name for name, kind in options.column_types if kind == "category"]
    columns = columns_of(booster, options.declared_columns(), marked)
    is_named = [column.name for column in columns] != [f"Column_{at}" for at in range(len(columns))]
    if not is_named and not booster.pandas_categorical:
        columns = unnamed_columns(len(columns), "Column_", options)
    classifies = (objective := booster.params.get("objective")) in _PROBABILITIES

    def predict(rows: Array, _: Mapping[str, Any]) -> Values:  # MLflow gives LightGBM no params
        scores = booster.predict(rows, num_threads=options.threads)
        return classified(scores) if classifies else {"prediction": scores}

    for_mlflow = SECOND_PROBABILITY if objective == "binary" else "probabilities"
    predicts = (for_mlflow if options.mlflow else "label") if classifies else "prediction"
    return _LightGbmModel(columns, is_named, predict, predicts, False, options)


def columns_of(booster: Any, spellings: Collection[str], marked: Collection[str]) -> list[Column]:
    """`spellings` are the names as they were before LightGBM changed their spaces. `marked` had the category type."""
    original = {name.replace(" ", "_"): name for name in spellings}
    columns = [Column(original.get(name, name)) for name in booster.feature_name()]
    if not (categories := booster.pandas_categorical):
        return columns
    # The file lists each such column's categories, but not which column they belong to.
    text = booster.model_to_string(1)
    treated = lightgbm.Booster(model_str=text).params.get("categorical_feature") or ()
    seen = dict(zip(map(id, columns), text.partition("\nfeature_infos=")[2].partition("\n")[0].split(), strict=True))
    coded = [one for at, one in enumerate(columns) if (one.name in marked if marked else at in treated)]
    pairs = zip(coded, categories, strict=False)
    if len(coded) != len(categories) or not (
        marked or all(_is_sure(seen[id(one)], names, seen.values()) for one, names in pairs)
    ):
        raise LoadError(
            f"its file doesn't say which {len(categories)} columns had pandas' category type; "
            'list them in its settings file, as in column_types = { size = "category" }'
        )
    for column, names in zip(coded, categories, strict=True):
        column.take_categories(names, is_coded=True)
    return columns


def _is_sure(values_seen: str, names: list[Any], of_every_column: Collection[str]) -> bool:
    """An ordered category is saved as a range of codes, and a column of integers may be treated as categories."""
    codes = [int(code) for code in values_seen.split(":") if code.isdecimal()]
    has_a_rival = len(names) > 2 and f"[0:{len(names) - 1}]" in of_every_column
    is_itself_the_codes = names == [*range(len(names))]
    return max(codes, default=0) < len(names) and (isinstance(names[0], str) or is_itself_the_codes or not has_a_rival)
