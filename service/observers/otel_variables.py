"""Reads the OTEL_ variables that name exporters, protocols and propagators.

A platform may set them in every container. So, as the specification says, a name that is unknown here is logged and
ignored, where the SDK would raise.
"""

import logging
import os
from collections.abc import Collection
from importlib.metadata import entry_points

from modelpool.runtime.core.errors import quote

logger = logging.getLogger(__name__)

EXPORTERS = "opentelemetry_traces_exporter"
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "http/json": "otlp_json_http", "grpc": "otlp_proto_grpc"}


def settle_propagators() -> None:
    """Drops unknown names from OTEL_PROPAGATORS. Call it before importing FastAPI, which would raise for them."""
    if os.environ.get("OTEL_PROPAGATORS"):
        if names := _known_names("OTEL_PROPAGATORS", {"none", *entry_points(group="opentelemetry_propagator").names}):
            os.environ["OTEL_PROPAGATORS"] = ",".join(names)
        else:
            del os.environ["OTEL_PROPAGATORS"]


def exporter_names() -> list[str]:
    """The entry points of the exporters that are asked for. With neither a name nor an endpoint, there are none."""
    has_endpoint = any(os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if is_disabled or not (has_endpoint or os.environ.get("OTEL_TRACES_EXPORTER")):
        return []
    known = {"none", "otlp", "zipkin", "console", *entry_points(group=EXPORTERS).names}
    names = _known_names("OTEL_TRACES_EXPORTER", known) or ["otlp"] * has_endpoint
    if "none" in names:
        return []
    protocols = (_known_names(f"OTEL_EXPORTER_OTLP_{kind}PROTOCOL", _OTLP_EXPORTERS) for kind in ("TRACES_", ""))
    protocol = next(filter(None, protocols), ["http/protobuf"])[0]
    return [{"otlp": _OTLP_EXPORTERS[protocol], "zipkin": "zipkin_json"}.get(name, name) for name in names]


def _known_names(variable: str, known: Collection[str]) -> list[str]:
    names = dict.fromkeys(name.strip().lower() for name in os.environ.get(variable, "").split(",") if name.strip())
    for name in names:
        if name not in known:
            logger.warning("%s: %s is ignored, as it is unknown or not installed", variable, quote(name))
    return [name for name in names if name in known]
