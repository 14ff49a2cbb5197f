"""pandas and polars DataFrames, for the client. Each library is imported only when its own DataFrame is given."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.rows import spread
from modelpool.runtime.core.specs import Array
from modelpool.service.formats.tables.columns import columns_named


def is_frame(value: Any) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(name), "DataFrame", ())) for name in ("pandas", "polars"))


def as_split(frame: Any, keep: Sequence[str], model_columns: Sequence[str]) -> dict[str, Any]:
    """The frame as MLflow's `dataframe_split`. A kept column is sent only if it is among `model_columns`."""
    if lost := [name for name in keep if name not in frame.columns]:
        raise InvalidInputError(f"keep: the table has no {columns_named([*map(str, lost)], map(str, frame.columns))}")
    names = [name for name in frame.columns if name not in keep or name in model_columns]
    if not _is_pandas(frame):
        return {"columns": names, "data": frame.select(names).fill_nan(None).rows()}
    part = frame[names]
    rows = part.astype(object).where(part.notna(), None).to_numpy().tolist()
    return {"columns": names, "data": rows}


def as_frame(outputs: Mapping[str, Array], classes: Mapping[str, Any], like: Any, keep: Sequence[str]) -> Any:
    columns: dict[str, Any] = {name: like[name] for name in keep}
    for name, array in outputs.items():
        if array.shape[:1] != (len(like),):
            raise InvalidInputError(
                f"the output {name!r} can't be a column of this DataFrame; leave it out of `outputs`"
            )
        columns |= spread(name, array, classes.get(name), columns)
    if _is_pandas(like):
        arrays = {name: getattr(one, "array", one) for name, one in columns.items()}
        return sys.modules["pandas"].DataFrame(arrays, like.index)
    return sys.modules["polars"].DataFrame(columns)


def _is_pandas(frame: Any) -> bool:
    return hasattr(frame, "iloc")
