"""Which of an estimator's methods are called, and what their results are named."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.specs import Array, TensorSpec, Values
from modelpool.runtime.engines.tabular.table_model import specs_of

_LOG_PROBABILITIES = {"predict_log_proba": "log_probabilities", "predict_joint_log_proba": "joint_log_probabilities"}


class EstimatorOutputs:
    def __init__(self, estimator: Any, predict_fn: str) -> None:
        """`estimator` is a pipeline's last step, and `predict_fn` is MLflow's `pyfunc_predict_fn`."""
        self._estimator, self._classes = estimator, _classes(estimator)
        self.first = "output" if not hasattr(estimator, "predict") else "label" if self._classes else "prediction"
        self._methods = {self.first: "transform" if self.first == "output" else "predict"}
        self._has_probabilities = self.first == "label" and hasattr(estimator, "predict_proba")
        if self.first == "prediction" and hasattr(estimator, "decision_function"):  # an outlier detector
            self._methods["score"] = "decision_function"
        self._for_mlflow: dict[str, str] = {}
        self.predicts = self.first if predict_fn == "predict" else self._add_for_mlflow(predict_fn)

    def _add_for_mlflow(self, predict_fn: str) -> str:
        if predict_fn == "score" or len(self._classes) > 1 or not hasattr(self._estimator, predict_fn):
            raise LoadError(f"its pyfunc_predict_fn, {quote(predict_fn)}, doesn't give one answer for each row")
        if predict_fn == "predict_proba" and self._classes and not _takes_params(self._estimator.predict_proba):
            return "probabilities"
        name = _LOG_PROBABILITIES.get(predict_fn, predict_fn)
        self._for_mlflow[name] = predict_fn
        return name

    def compute(self, table: Any, params: Mapping[str, Any]) -> Values:
        answer = {name: getattr(self._estimator, method)(table) for name, method in self._methods.items()}
        if self._has_probabilities:
            answer |= _by_probability_name(self._estimator.predict_proba(table))
        for name, method in self._for_mlflow.items():
            function = getattr(self._estimator, method)
            answer[name] = function(table, params=dict(params)) if _takes_params(function) else function(table)
        return {name: _as_array(result) for name, result in answer.items()}

    def specs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        """`answer` is for the example, if that ran."""
        if not self._classes:
            unknown = tuple(TensorSpec(name, "float64", None) for name in self._methods)
            return specs_of(answer, {}) if answer else unknown
        first_classes = next(iter(self._classes.values()))
        if answer is None:
            answer = {"label": _as_array(np.array(first_classes[:1], object))}
            if self._has_probabilities:
                answer |= {name: np.empty((1, len(own))) for name, own in self._classes.items()}
            answer |= {name: np.empty((1, len(first_classes))) for name in self._for_mlflow}
        classes = self._classes | dict.fromkeys(_LOG_PROBABILITIES.values(), first_classes)
        fitting = {name: classes[name] for name in answer.keys() & classes.keys()}
        return specs_of(answer, {name: own for name, own in fitting.items() if answer[name].shape[1:] == (len(own),)})


def _classes(estimator: Any) -> dict[str, list[Any]]:
    """By the name of the output that has their probabilities."""
    if (classes := getattr(estimator, "classes_", None)) is None:
        return {}
    has_several_targets = isinstance(classes, list) and np.ndim(classes[0])
    by_name = _by_probability_name(classes if has_several_targets else np.asarray(classes))
    return {name: np.asarray(own).tolist() for name, own in by_name.items()}


def _by_probability_name(result: Any) -> dict[str, Any]:
    """A classifier of several targets gives a list, with an item for each."""
    if isinstance(result, list):
        return {f"probabilities_{at}": item for at, item in enumerate(result)}
    return {"probabilities": result}


def _takes_params(function: Any) -> bool:
    """MLflow gives them only to an argument of that name, and not to `**params`."""
    argument = inspect.signature(function).parameters.get("params")
    return argument is not None and argument.kind is not argument.VAR_KEYWORD


def _as_array(result: Any) -> Array:
    array = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
    if array.dtype.kind not in "OU":
        return array
    if all(isinstance(item, str) for item in array.flat):
        return array.astype(str).astype(object)
    if (numbers := np.array(array.tolist())).dtype.kind in "OU":
        raise InvalidInputError("its answer mixes text with numbers, which one output can't hold")
    return numbers
