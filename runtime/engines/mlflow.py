"""What an MLflow folder's `MLmodel` file says of the model beside it. MLflow itself is not needed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote, unknown
from modelpool.runtime.core.specs import DTYPES, TensorSpec
from modelpool.runtime.core.values import conform

FILE = "MLmodel"
SECOND_PROBABILITY = "probabilities[1]"
"""What MLflow gives for a Booster of two classes, in place of a whole output."""
PYFUNC = "python_function"
BODY, PREDICTIONS = "body", "predictions"
"""For a PYFUNC model: the input that is a whole body of MLflow's, and the output that is MLflow's own reply."""
_FLAVOURS = ("sklearn", "xgboost", "lightgbm", "onnx", PYFUNC)
_TYPES = {"double": "float64", "float": "float32", "long": "int64", "integer": "int32", "boolean": "bool"}


@dataclass(frozen=True)
class MlflowModel:
    flavour: str
    file: str
    column_types: dict[str, str]
    """In the signature's order."""
    optional_columns: frozenset[str]
    model_class: str
    predict_fn: str
    params: dict[str, dict[str, Any]]
    """Each one's `type`, `shape` and `default`."""
    inputs: list[dict[str, Any]]
    """As the signature lists them."""
    python: str | None
    """The version that saved it, such as 3.11."""

    def with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every param of the signature, once a request's own are checked against it."""
        params = {name: param.get("default") for name, param in self.params.items()}
        for name, value in given.items():
            if name not in params:
                raise InvalidInputError(unknown("param", name, params))
            kind, shape = self.params[name].get("type", ""), tuple(self.params[name].get("shape") or ())
            spec = TensorSpec(f"params.{name}", _TYPES.get(kind, kind), shape)
            params[name] = conform(spec, value).tolist() if spec.dtype in DTYPES else value
        return params


def read_mlmodel(folder: Path) -> MlflowModel | None:
    if not (folder / FILE).is_file():
        return None
    import yaml

    try:
        described = yaml.safe_load((folder / FILE).read_bytes())
        flavours = described["flavors"]
        if (name := next((name for name in _FLAVOURS if name in flavours), None)) is None:
            raise LoadError(f"{FILE} has the flavours {quote([*flavours])}, and none of {quote(_FLAVOURS)}")
        flavour, signature = flavours[name], described.get("signature") or {}
        inputs, params = (json.loads(signature.get(part) or "[]") for part in ("inputs", "params"))
        columns = [one for one in inputs if one.get("name") is not None and one["type"] != "tensor"]
        return MlflowModel(
            name,
            FILE if name == PYFUNC else flavour.get("pickled_model") or flavour["data"],
            {str(one["name"]): _TYPES.get(one["type"], one["type"]) for one in columns},
            frozenset(str(one["name"]) for one in columns if not one.get("required", not one.get("optional"))),
            str(flavour.get("model_class", "Booster")),
            flavours.get(PYFUNC, {}).get("predict_fn", "predict"),
            {one["name"]: one for one in params},
            inputs,
            ".".join(str(flavours.get(PYFUNC, {}).get("python_version", "")).split(".")[:2]) or None,
        )
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise LoadError(f"{FILE} is not as MLflow writes it: {' '.join(repr(error).split())[:200]}") from error
