"""Log lines for a terminal, or as JSON. Either way, no user's text can start a line of its own."""

import json
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from time import perf_counter
from typing import Any

from modelpool.service.formats.terminal import printable
from modelpool.service.observers.record import Record

_access = logging.getLogger("modelpool.access")
_FIELDS = ("request_id", "trace_id", "client", "method", "path", "status", "model", "version", "duration_ms")


def configure(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("modelpool").setLevel(level.upper())
    _access.setLevel(logging.INFO)


def ids_of(record: Record) -> dict[str, str]:
    trace = {"trace_id": f"{record.span_trace_id:032x}"} if record.span_trace_id else {}
    return {"request_id": record.id.decode(), **trace}


def log_access(records: Sequence[Record]) -> None:
    """Logs a line for each request. The query is left out, in case a client has put a key in it."""
    for record in records:
        fields = {
            **ids_of(record),
            "client": record.client,
            "method": record.verb,
            "path": record.path,
            "status": record.status,
            "model": record.model or None,
            "version": record.version or None,
            "duration_ms": round((perf_counter() - record.started) * 1e3, 3),
        }
        line = "%(method)s %(path)s %(status)d %(duration_ms).1f ms" + " (version %(version)s)" * bool(record.version)
        _access.info(line, fields, extra=fields)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802 - the base class's name
        request = f" [{vars(record)['request_id']}]" if "request_id" in vars(record) else ""
        message = printable(record.message)
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname}{request} {message}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: vars(record)[name] for name in _FIELDS if name in vars(record)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)
