"""Runs XGBoost's `.ubj` and `.json` files, as the Booster or the estimator that saved them does."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.engines.contract import LoadOptions, Model
from modelpool.runtime.engines.faults import loading
from modelpool.runtime.engines.mlflow import SECOND_PROBABILITY
from modelpool.runtime.engines.tabular.booster import BoosterModel, classified
from modelpool.runtime.engines.tabular.column import Column, CutName, unnamed_columns
from modelpool.runtime.engines.tabular.saved_by import xgboost_version
from modelpool.runtime.engines.tabular.versions import check_written_by

_PROBABILITIES = ("binary:logistic", "multi:softprob", "multi:softmax")
# MLflow passes on the params that `predict` has, and drops the others.
_ESTIMATORS_PARAMS = ("output_margin", "iteration_range", "base_margin")
_BOOSTERS_PARAMS = (
    *("output_margin", "iteration_range", "strict_shape", "training"),
    *("pred_leaf", "pred_contribs", "approx_contribs", "pred_interactions"),
)
_PRIVATE_USE = 0xF0000
_CATEGORY_TYPES = dict(enumerate(("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"), 9))


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    with phases("prepare"), loading("XGBoost"):
        content = source.read_bytes().removeprefix(b"\xef\xbb\xbf")
        check_written_by("xgboost", xgboost_version([content[-128:]]), xgboost.__version__)
        booster = xgboost.Booster({"nthread": options.threads}, model_file=bytearray(_without_leading_space(content)))
        trees = _Trees(booster, options)
    columns = columns_of(booster) if booster.feature_names else unnamed_columns(booster.num_features(), "f", options)
    return BoosterModel(
        columns, bool(booster.feature_names), trees.answer, trees.predicts, trees.is_multilabel, options
    )


class _Trees:
    """XGBoost's estimators need scikit-learn, so their few rules are followed here."""

    def __init__(self, booster: Any, options: LoadOptions) -> None:
        learner, mlflow = json.loads(booster.save_config())["learner"], options.mlflow
        self._booster, objective = booster, learner["objective"]["name"]
        classes = int(learner["learner_model_param"]["num_class"])
        saved_as = (mlflow.model_class if mlflow else booster.attr("scikit_learn") or "booster").lower()
        is_estimator = not saved_as.endswith("booster")
        self._classifies = "classifier" in saved_as if is_estimator else objective in _PROBABILITIES
        self._is_linear = learner["gradient_booster"]["name"] == "gblinear"
        self._is_softmax = objective == "multi:softmax"
        self.is_multilabel = int(learner["learner_model_param"]["num_target"]) > 1
        self._label_each = self.is_multilabel or (is_estimator and classes == 2 and not self._is_softmax)
        best = booster.attr("best_iteration") if is_estimator and not self._is_linear else None
        self._rounds = (0, 0 if best is None else int(best) + 1)
        taken = _ESTIMATORS_PARAMS if is_estimator else _BOOSTERS_PARAMS
        self._param_names = [name for name in taken if mlflow and name in mlflow.params]
        self._is_estimator = is_estimator
        if self._param_names or not self._classifies:
            self.predicts = "prediction"
        elif is_estimator or self._is_softmax or not mlflow:
            self.predicts = "label"
        else:
            self.predicts = "probabilities" if classes or self.is_multilabel else SECOND_PROBABILITY

    def answer(self, rows: Array, params: Mapping[str, Any]) -> Values:
        asked = {name: params[name] for name in self._param_names if params[name] is not None}
        if not self._classifies:
            return {"prediction": self._predict(rows, **asked)}
        shared = {name: asked[name] for name in ("iteration_range", "base_margin") if name in asked}
        scores = self._predict(rows, output_margin=self._is_softmax, **shared)  # softmax would give only the label
        if self._is_softmax:
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        answer = classified(scores, self._label_each)
        if self._param_names:
            gives_label = self._is_estimator and not asked.get("output_margin")
            answer["prediction"] = answer["label"] if gives_label else self._predict(rows, **asked)
        return answer

    def _predict(
        self,
        rows: Array,
        output_margin: bool = False,
        iteration_range: Any = (0, 0),
        base_margin: Any = None,
        **rest: Any,
    ) -> Array:
        rounds = tuple(iteration_range)
        if self._is_estimator and (rounds[1] == 0 or self._is_linear):
            rounds = self._rounds
        if self._is_linear or rest or base_margin is not None:
            table = xgboost.DMatrix(rows, base_margin=base_margin)
            scores = self._booster.predict(
                table, output_margin=output_margin, iteration_range=rounds, validate_features=False, **rest
            )
        else:
            kind = "margin" if output_margin else "value"
            scores = self._booster.inplace_predict(rows, rounds, kind, validate_features=False)
        return np.array(scores)


def columns_of(booster: Any) -> list[Column]:
    columns = [Column(name) for name in booster.feature_names or (f"f{at}" for at in range(booster.num_features()))]
    if "c" in (booster.feature_types or ()):
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
        saved = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", ())
        for column, coding in zip(columns, saved, strict=False):
            names = coding["values"]
            if "offsets" in coding:
                names = _texts(column, names, coding["offsets"])
            elif names:  # XGBoost refuses integers of another width than in training
                column.originals = np.array(names).astype(_CATEGORY_TYPES[coding["type"]])
            if names:
                column.take_categories(names, is_coded=True)
                column.refuses_unseen = True
        for column, kind in zip(columns, booster.feature_types, strict=True):  # in an array, values are codes anyway
            column.takes_codes = kind == "c" and not column.categories and bool(booster.feature_names)
    return columns


def _texts(column: Column, values: list[int], offsets: list[int]) -> list[str]:
    """From pandas, XGBoost 3.1 and 3.2 count offsets in characters, and keep only that many bytes.

    From Arrow and polars they count bytes, and the file doesn't say which it was, so both readings are known.
    """
    content, bounds = bytes(value % 256 for value in values), list(pairwise(offsets))
    by_bytes: list[str] = []
    with suppress(UnicodeDecodeError):
        by_bytes = [content[start:end].decode() for start, end in bounds]
    if content.isascii() or (by_bytes and tuple(map(int, xgboost.__version__.split(".")[:2])) > (3, 2)):
        return by_bytes
    text = content.decode(errors="ignore")
    names = [text[start:end] for start, end in bounds if end <= len(text)]
    follows = names[-1] if names and names == sorted(names) else ""
    for start, end in bounds[len(names) :]:
        cut = CutName(content[len(text[:start].encode()) :] if start <= len(text) else b"", end - start, follows)
        names.append(_stand_in(cut, len(names)))
        column.cut_names[names[-1]] = cut
    column.aliases = dict(zip(by_bytes, names, strict=False))
    if any(column.aliases.get(name, name) != name for name in names):
        raise LoadError(
            f"XGBoost saved the categories of {quote(column.name)} so that they can be read in two ways, since some "
            "are not ASCII; fit the model again with an OrdinalEncoder before it"
        )
    return names


def _stand_in(cut: CutName, code: int) -> str:
    """A name that XGBoost can't tell from the one that it cut."""
    completions = ((cut.start + filler * 3).decode(errors="ignore") for filler in (b"\x80", b"\xa0"))
    return next(one for one in completions if one.encode().startswith(cut.start)).ljust(
        cut.length, chr(_PRIVATE_USE + code)
    )


def _without_leading_space(content: bytes) -> bytes:
    """XGBoost tells JSON from its binary form by the byte after the brace, which an editor may have made a space."""
    return re.sub(rb'^\s*\{\s*"', b'{"', content[:64]) + content[64:]
