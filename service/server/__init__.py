"""Puts the routes and the transports together, as an app and as a process."""

from modelpool.service.observers.otel_variables import settle_propagators

settle_propagators()
