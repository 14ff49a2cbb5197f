"""modelpool's own dialect: JSON, .npy, .npz, a table, an image or audio in, and any but the last two out."""

from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import quote as percent_encode

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, quote
from modelpool.runtime.core.npy import names_in_npz, read_npy, read_npz, unpacked_size, write_npy, write_npz
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.core.values import conform_all
from modelpool.service.dialects.call import JSON_TYPE, Call, Headers, Reply, Target, event
from modelpool.service.dialects.merging import parse_rows
from modelpool.service.dialects.options import set_from_query, set_option
from modelpool.service.formats.json_inputs import are_records, names_in_json, read_tensors
from modelpool.service.formats.json_reader import ARRAYS, JsonDocument, plain
from modelpool.service.formats.json_writer import dumps
from modelpool.service.formats.tables.cells import Cells
from modelpool.service.formats.tables.columns import Table, read_table, unread_columns, with_numbered_columns
from modelpool.service.formats.tables.csv_files import CsvTable
from modelpool.service.formats.tables.forms import (
    CSV,
    as_array,
    file_type_in,
    flat_columns,
    open_file,
    open_records,
    open_split,
    write_file,
)

NPY, NPZ = b"application/x-npy", b"application/x-npz"
_ANY = b"*/*"
_FRAMES = ("dataframe_split", "dataframe_records")
_MUCH_CSV = 32 * 1024


def is_media(body: bytes) -> bool:
    """For a body that is not JSON after all, since curl and InferenceClient may name no type, or a wrong one."""
    from modelpool.runtime.core.pictures import is_picture
    from modelpool.runtime.core.sounds import is_sound

    return is_sound(body) or is_picture(body)


class NativeCall(Call):
    _null_is_nan = False
    _accept = b""
    """The Accept header, if it names a numpy format."""
    _document: JsonDocument | None = None
    _file_type: bytes | None = None
    _reply_type: bytes | None = None
    """Of a table, if one is sent and if one is asked for."""
    _frame: tuple[str, Any] | None = None
    _in_the_query: Mapping[str, str] = {}
    """The other inputs, beside an image or a recording that is the body."""
    _kept: Mapping[str, Any] = {}
    _skips_unknown_columns = False
    _header_is_optional = False
    _has_header = True
    """A CSV with no header gets a reply with none, so that their lines match."""

    parse_for_merging = staticmethod(parse_rows)

    def __init__(self, target: Target, query: bytes, headers: dict[bytes, bytes], body: bytes) -> None:
        self.model, self.version = target
        self.size, self._body, self._media_type = len(body), body, headers.get(b"content-type", b"").lower()
        self._is_media = self._media_type.startswith((b"image/", b"audio/"))
        self.is_raw = self._is_media or self._media_type.startswith(NPY)
        if query:
            self._in_the_query = set_from_query(self, query, skip_unknown=self._is_media)
        if self._media_type and self._media_type != JSON_TYPE[1]:
            self._file_type = file_type_in(self._media_type)
        if (accept := headers.get(b"accept", _ANY).lower()) != _ANY:
            if b"text/event-stream" in accept:
                self.wants_events, accept = True, b""
            self._accept = accept if NPY in accept or NPZ in accept else b""
            self._reply_type = None if b"json" in accept else file_type_in(accept)

    def read_options(self) -> None:
        if self._media_type.startswith(NPZ):
            self.size, self.is_packed = unpacked_size(self._body), True
        if self._media_type.startswith(b"multipart/") and self._body.startswith(b"--"):
            raise InvalidInputError("the body is a form; send the file itself as the body, as curl --data-binary does")
        if self.is_raw or self.is_packed or self._file_type:
            return
        try:
            self._document = document = JsonDocument(self._merged or self._body, self._null_is_nan)
        except (InvalidInputError, TooLargeError):
            if not is_media(self._body):
                raise
            self._is_media = self.is_raw = True
            return
        self._body, fields = b"", document.fields(document.root, "the body")
        self._inputs, self._instances = fields.pop("inputs", None), fields.pop("instances", None)
        for name in fields:
            self._read_field(document, name, fields[name])

    def _read_field(self, document: JsonDocument, name: str, node: Any) -> None:
        if name in ("outputs", "keep") and isinstance(node, ARRAYS):
            set_option(self, name, [*map(plain, document.items(node, name))])
        elif name in _FRAMES and (self._frame or self._inputs is not None or self._instances is not None):
            raise InvalidInputError(f"the body has {quote(name)}, and so can have no other inputs")
        elif name in _FRAMES:
            self._frame = name, node
        else:
            set_option(self, name, plain(node))

    def is_heavy(self, method: MethodSpec | None = None) -> bool:
        """A small Parquet file may unpack to a large table."""
        if self._file_type and method:
            return self._file_type != CSV or self.size > _MUCH_CSV
        return super().is_heavy(method)

    def can_be_merged(self) -> bool:
        return self._document is not None and super().can_be_merged()

    def input_names(self) -> Collection[str]:
        if self._document is not None:
            return names_in_json(self._instances if self._inputs is None else self._inputs)
        return names_in_npz(self._body) if self.is_packed else ()

    def read_inputs(self, method: MethodSpec) -> Values:
        body, self._body = self._body, b""
        if self._is_media:
            files = [spec for spec in method.inputs if spec.dtype == "bytes"]
            if (spec := files[0] if len(files) == 1 else method.only_input()).dtype != "bytes":
                raise spec.invalid(f"expected {spec.dtype} values, got an image or a recording")
            others = {name: _from_text(method.input(name), text) for name, text in self._in_the_query.items()}
            return conform_all(method, others | {spec.name: body})
        if self._file_type:
            if self._header_is_optional and self._file_type == CSV:
                method = with_numbered_columns(method)
            table = open_file(self._file_type, body, method, self.decimal, self._header_is_optional)
            del body
            self._has_header = not isinstance(table, CsvTable) or table.has_header
            return self._read_table(table, method)
        if self._document is None:
            self._refuse_keep()
            return conform_all(method, read_npz(body) if self.is_packed else {method.only_input().name: read_npy(body)})
        found = self._read_json(self._document, method)  # the parser's memory is free again before a table is read
        return self._read_table(found, method) if isinstance(found, Cells) else found

    def _read_json(self, document: JsonDocument, method: MethodSpec) -> Cells | Values:
        inputs, instances, frame = self._inputs, self._instances, self._frame
        self._document = self._inputs = self._instances = self._frame = None
        if frame and frame[0] == "dataframe_split":
            names, rows = open_split(document, frame[1])
            if names is not None:
                return Cells.from_rows(names, map(plain, rows))
            inputs = plain(rows)
        elif frame and (instances := frame[1]):
            return open_records(document, instances, quote(frame[0]), method)
        if inputs is None and are_records(instances, method):
            return open_records(document, instances, '"instances"', method)
        self._refuse_keep()
        return read_tensors(document, inputs, instances, method)

    def _read_table(self, table: Table, method: MethodSpec) -> Values:
        if self.extra_columns == "keep":
            self.keep = [*(self.keep or ()), *unread_columns(table, method, self.keep or ())]
        skips = self._skips_unknown_columns or bool(self.extra_columns)
        inputs, self._kept = read_table(table, method, self.keep or (), skips)
        self.by_row = self.by_row or bool(self._kept or self._reply_type)
        return inputs

    def _refuse_keep(self) -> None:
        if self.keep:
            raise InvalidInputError(
                '"keep" is for a table with rows: records, "dataframe_split", CSV, Parquet or Arrow'
            )

    def _with_kept(self, outputs: Values) -> Values:
        return {name: as_array(column) for name, column in self._kept.items()} | outputs if self._kept else outputs

    def is_binary(self, output: str) -> bool:
        return bool(self._accept) or self._reply_type not in (None, CSV)

    def write_reply(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        if self._reply_type:
            body = write_file(self._reply_type, flat_columns(method, outputs, self._kept), self._has_header)
            kind = self._reply_type + b"; charset=utf-8" * (self._reply_type == CSV)
            return [(b"content-type", kind), *_names_of(model)], body
        if self._accept and self._kept:
            raise InvalidInputError('"keep" needs a reply in JSON, CSV, Parquet or Arrow')
        if self._accept and (reply := self._write_arrays(model, method, outputs)):
            return reply
        return [JSON_TYPE], dumps(self._document_of(model, self._with_kept(outputs), trace_id))

    def write_event(self, model: ServableHandle, method: MethodSpec, result: Values) -> bytes:
        return event(self._document_of(model, self._with_kept(result), None))

    def write_results(
        self, model: ServableHandle, method: MethodSpec, results: list[Values], trace_id: str | None
    ) -> Reply:
        if self._accept or self._reply_type or type(self) is not NativeCall:
            return super().write_results(model, method, results, trace_id)
        return [JSON_TYPE], dumps(self._document_of(model, [*map(self._with_kept, results)], trace_id))

    def _document_of(self, model: ServableHandle, outputs: object, trace_id: str | None) -> dict[str, Any]:
        document = {"model": model.name, "version": model.version, "outputs": outputs}
        if trace_id:
            document["trace_id"] = trace_id
        return document | self.remarks() if self.notes else document

    def _write_arrays(self, model: ServableHandle, method: MethodSpec, outputs: Values) -> Reply | None:
        """None if .npy can't hold the outputs, and the caller takes JSON too."""
        if NPZ not in self._accept and len(outputs) > 1:
            if b"json" in self._accept or b"*/*" in self._accept:
                self._accept = b""
                self.reply_size(outputs)
                return None
            raise InvalidInputError(
                f'a .npy holds one array, so name one of {quote([*outputs])} in "outputs", or accept {NPZ.decode()}'
            )
        arrays = {name: method.output(name).as_tensor(value) for name, value in outputs.items()}
        kind, body = (NPZ, write_npz(arrays)) if NPZ in self._accept else (NPY, write_npy(*arrays.values()))
        return [(b"content-type", kind), *_names_of(model)], body


def _from_text(spec: TensorSpec, text: str) -> Any:
    try:
        return text if spec.dtype == "string" else plain(JsonDocument(text.encode()).root)
    except InvalidInputError:
        raise spec.invalid(f"expected a {spec.dtype} value in the query, got {quote(text)}") from None


def _names_of(model: ServableHandle) -> Headers:
    return [(b"x-model", percent_encode(model.name).encode()), (b"x-model-version", model.version.encode())]
