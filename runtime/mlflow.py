"""What an MLflow folder's `MLmodel` file says of the model beside it. MLflow itself is not needed."""

import json
from dataclasses import dataclass
from pathlib import Path

from modelpool.runtime.errors import LoadError, quote

FILE = "MLmodel"
_FLAVOURS = ("sklearn", "xgboost", "lightgbm", "onnx")
_TYPES = {"double": "float64", "float": "float32", "long": "int64", "integer": "int32", "boolean": "bool"}


@dataclass(frozen=True)
class MlflowModel:
    flavour: str
    file: str
    saved_by: str | None
    column_types: dict[str, str]
    """In the signature's order."""
    is_booster: bool
    """Whether it is the library's own Booster, whose `predict` gives probabilities, and uses every tree."""
    predict_fn: str


def read_mlmodel(folder: Path) -> MlflowModel | None:
    if not (folder / FILE).is_file():
        return None
    import yaml

    try:
        described = yaml.safe_load((folder / FILE).read_bytes())
        flavours = described["flavors"]
        if (name := next((name for name in _FLAVOURS if name in flavours), None)) is None:
            raise LoadError(f"{FILE} has the flavours {quote([*flavours])}, and none of {quote(_FLAVOURS)}")
        flavour, signature = flavours[name], json.loads((described.get("signature") or {}).get("inputs") or "[]")
        columns = [one for one in signature if one.get("name") is not None and one["type"] != "tensor"]
        return MlflowModel(
            name,
            flavour.get("pickled_model") or flavour["data"],
            next((str(value) for key, value in flavour.items() if key.endswith("_version")), None),
            {str(one["name"]): _TYPES.get(one["type"], one["type"]) for one in columns},
            str(flavour.get("model_class", "Booster" * (name != "sklearn"))).endswith("Booster"),
            flavours.get("python_function", {}).get("predict_fn", "predict"),
        )
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise LoadError(f"{FILE} is not as MLflow writes it: {' '.join(repr(error).split())[:200]}") from error
