"""Runs XGBoost's `.ubj` and `.json` files."""

import json
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from modelpool.runtime.engines.contract import LoadOptions, Model
from modelpool.runtime.engines.faults import loading
from modelpool.runtime.engines.tabular.booster import BoosterModel
from modelpool.runtime.engines.tabular.table_model import Column, version_warning
from modelpool.runtime.phases import Phases
from modelpool.runtime.specs import Array

_VERSION = re.compile(rb'"version"\s*:\s*\[\s*(\d+),\s*(\d+),\s*(\d+)|version\[#L\0{7}\x03i(.)i(.)i(.)', re.DOTALL)
_PROBABILITIES = ("binary:logistic", "multi:softprob", "multi:softmax")


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    with phases("prepare"), loading("XGBoost"):
        content = source.read_bytes().removeprefix(b"\xef\xbb\xbf")
        booster = xgboost.Booster({"nthread": options.threads}, model_file=bytearray(_as_it_is_read(content)))
        learner = json.loads(booster.save_config())["learner"]
    objective, best = learner["objective"]["name"], booster.attr("best_iteration")
    every_tree = best is None or (options.mlflow is not None and options.mlflow.is_booster)
    trees = (0, 0 if every_tree else int(best) + 1)
    is_linear = learner["gradient_booster"]["name"] == "gblinear"

    def predict(rows: Array) -> Array:
        as_margin = objective == "multi:softmax"  # which would give only the label
        if is_linear:
            scores = booster.predict(xgboost.DMatrix(rows), output_margin=as_margin, validate_features=False)
        else:
            scores = booster.inplace_predict(rows, trees, "margin" if as_margin else "value", validate_features=False)
        if as_margin:
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        return np.array(scores)

    is_multilabel = int(learner["learner_model_param"]["num_target"]) > 1
    classifies = objective in _PROBABILITIES and "regressor" not in (booster.attr("scikit_learn") or "")
    columns = columns_of(booster)
    model = BoosterModel(columns, bool(booster.feature_names), predict, classifies, is_multilabel, True, options)
    if objective == "multi:softmax":
        model.properties = {**model.properties, "predicts": "label"}
    model.warning = version_warning("XGBoost", _saved_by(content), xgboost.__version__)
    if lost := [column.name for column in columns if any(isinstance(name, bytes) for name in column.categories)]:
        model.warning = f"XGBoost didn't save the last categories of {lost} whole, since some are not ASCII"
    return model


def columns_of(booster: Any) -> list[Column]:
    columns = [Column(name) for name in booster.feature_names or (f"f{at}" for at in range(booster.num_features()))]
    if "c" in (booster.feature_types or ()):
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
        # Before version 3.1 the names were not saved, and such a column takes the codes.
        saved = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", ())
        for column, coding in zip(columns, saved, strict=False):
            if names := _texts(coding["values"], coding["offsets"]) if "offsets" in coding else coding["values"]:
                column.take_categories(names, is_coded=True)
    return columns


def _texts(values: list[int], offsets: list[int]) -> list[str | bytes]:
    """From pandas, XGBoost 3.1 and 3.2 count offsets in characters, and keep only that many bytes.

    A name that is lost that way becomes bytes, which no request's text equals.
    """
    content = bytes(value % 256 for value in values)
    if tuple(map(int, xgboost.__version__.split(".")[:2])) > (3, 2):
        with suppress(UnicodeDecodeError):
            return [content[start:end].decode() for start, end in pairwise(offsets)]
    text = content.decode(errors="ignore")
    return [text[start:end] if end <= len(text) else b"%d" % start for start, end in pairwise(offsets)]


def _as_it_is_read(content: bytes) -> bytes:
    """XGBoost tells JSON from its binary form by the byte after the brace, which an editor may have made a space."""
    return re.sub(rb'^\s*\{\s*"', b'{"', content[:64]) + content[64:]


def _saved_by(content: bytes) -> str | None:
    if not (found := _VERSION.search(content[-128:])):
        return None
    return ".".join(map(bytes.decode, found.groups()[:3]) if found[1] else (str(one[0]) for one in found.groups()[3:]))
