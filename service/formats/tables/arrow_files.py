"""Parquet files and Arrow streams. It is imported only when one is sent or asked for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, missing_extra, quote
from modelpool.runtime.core.specs import Array, TensorSpec
from modelpool.runtime.core.values import convert
from modelpool.service.formats.json_reader import MAX_VALUES
from modelpool.service.formats.tables.cells import column_of

os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # so that a shrink gives its memory back
try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise InvalidInputError(f"Parquet and Arrow are not installed: this {missing_extra('tables')}") from None

__all__ = ["ArrowTable", "pa", "pq", "reading", "to_bytes", "write_arrow"]
_MOST_CELLS = 2 * MAX_VALUES
_MOST_BYTES = 2**30
_ROWS_AT_A_TIME = 8192


class ArrowTable:
    def __init__(self, body: bytes, is_parquet: bool) -> None:
        with reading("the body"):
            if is_parquet:
                file = pq.ParquetFile(pa.BufferReader(body), pre_buffer=False)
                groups = (file.metadata.row_group(at) for at in range(file.num_row_groups))
                unpacked = sum(one.total_byte_size for one in groups)
                _check_size(file.metadata.num_rows * file.metadata.num_columns, unpacked)
                schema, batches = file.schema_arrow, file.iter_batches(_ROWS_AT_A_TIME, use_threads=False)
            else:
                batches = pa.ipc.open_stream(body, options=pa.ipc.IpcReadOptions(use_threads=False))
                schema = batches.schema
            whole, cells, size = [], 0, 0
            for batch in batches:
                batch.validate(full=True)
                whole.append(batch)
                _check_size(cells := cells + batch.num_rows * batch.num_columns, size := size + batch.nbytes)
            self._table = pa.Table.from_batches(whole, schema)
        self.names = self._table.column_names
        self.indexes = (schema.pandas_metadata or {}).get("index_columns", ())

    def read(self, position: int, spec: TensorSpec) -> Array:
        with reading("the body"):
            column = self._table.column(position).combine_chunks()
            kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            if pa.types.is_temporal(kind) and spec.dtype == "string":
                column = column.cast(kind := pa.string())
            is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
            if is_text and spec.dtype == "string" and (spec.nullable or not column.null_count):
                # Equal texts share one object, which is far quicker to make and to send to a worker.
                coded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
                texts = np.array([*coded.dictionary.to_pylist(), None], object)
                return np.asarray(texts[coded.indices.cast(pa.int64()).fill_null(-1).to_numpy()])
            is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            if is_number and spec.numpy_dtype.kind in ("f" if column.null_count else "fiu"):
                return convert(spec, column.to_numpy(zero_copy_only=False))
            return column_of((column.cast(pa.float64()) if pa.types.is_decimal(kind) else column).to_pylist(), spec)

    def kept(self, position: int) -> Any:
        return self._table.column(position)


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise InvalidInputError(f"{what} can't be read as Parquet or Arrow: {quote(str(error))}") from error


def _check_size(cells: int, size: int) -> None:
    if cells > _MOST_CELLS or size > _MOST_BYTES:
        raise TooLargeError(f"the table unpacks to over {_MOST_CELLS} cells or {_MOST_BYTES} bytes; send it in parts")


def write_arrow(columns: Mapping[str, Any], as_parquet: bool) -> bytes:
    try:
        table = pa.table({name: _as_arrow(column) for name, column in columns.items()})
    except (pa.ArrowException, OverflowError) as error:
        raise InvalidInputError(f"a column mixes types, which Parquet and Arrow can't hold: {error}") from error
    return to_bytes(table, as_parquet)


def to_bytes(table: Any, as_parquet: bool = False) -> bytes:
    sink = pa.BufferOutputStream()
    with (pq.ParquetWriter if as_parquet else pa.ipc.new_stream)(sink, table.schema) as writer:
        writer.write(table)
    return bytes(sink.getvalue())


def _as_arrow(column: Any) -> Any:
    """An empty column of text keeps the string type, so that the parts of a long file have one schema."""
    if not isinstance(column, np.ndarray):
        return column
    array = pa.array(column.astype(np.float32) if column.dtype.name == "bfloat16" else column)
    return array.cast(pa.string()) if pa.types.is_null(array.type) else array
