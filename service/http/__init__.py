"""The HTTP transport. A small inference request goes straight from `connection` to `gateway`, and others by ASGI."""

from modelpool.service.observers.otel_variables import settle_propagators

settle_propagators()
