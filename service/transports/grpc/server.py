"""Serves the Open Inference Protocol over gRPC, on the event loop that HTTP runs on."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # workers are started by exec, and need none

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from modelpool.runtime.core.errors import InvalidInputError, LoadError, NotReadyError
from modelpool.service.dialects.call import Reply
from modelpool.service.errors import GRPC_CODES, CallerLeftError
from modelpool.service.inference import open_inference
from modelpool.service.inference.infer import infer
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Head, Record
from modelpool.service.transports.grpc.call import GrpcCall
from modelpool.service.transports.grpc.connections import MAX_CALLS, Connections
from modelpool.service.transports.grpc.messages import POOL, SERVICE, message_class, parameters_of

_OPEN = ("ServerLive", "ServerReady")
_ADMIN = ("RepositoryModelLoad", "RepositoryModelUnload")
_HEALTH = health_pb2.HealthCheckResponse
_SECONDS_BETWEEN_LOOKS = 0.2
_DEADLINES_DIFFER_BY = 0.05  # a client cancels at its own deadline, which comes a little before ours


async def start(service: Service) -> int:
    """Returns its port. It stops when the service closes."""
    settings = service.settings
    limits = {
        "max_receive_message_length": min(settings.max_body, 2**31 - 1),
        "max_send_message_length": -1,
        "max_concurrent_streams": MAX_CALLS,
        "http2.bdp_probe": 0,  # or gRPC would take in megabytes of every message before we ask for it
        "so_reuseport": 0,
    }
    server = grpc.aio.server(options=[(f"grpc.{name}", value) for name, value in limits.items()])
    calls = _Calls(service, connections := Connections(service.byte_budget, settings))
    # On the wire these are unary calls. Taken as streams, their messages are read only when we ask.
    handlers = {
        one.name: grpc.stream_unary_rpc_method_handler(partial(calls.handle, one.name)) for one in SERVICE.methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(_Health(service), server)
    POOL.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)
    reflection.enable_server_reflection([SERVICE.full_name, "grpc.health.v1.Health"], server, POOL)
    address = f"{f'[{settings.host}]' if ':' in settings.host else settings.host}:{settings.grpc_port}"
    try:
        if chain := settings.ssl_certfile:
            pair = (settings.ssl_keyfile or chain).read_bytes(), chain.read_bytes()
            port: int = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise LoadError(
            f"can't listen for gRPC on {settings.host}, port {settings.grpc_port}; choose another with --grpc-port"
        ) from error
    connections.port = port
    await server.start()
    service.before_closing.append(lambda: server.stop(service.repository.longest_timeout()))
    return port


class _Calls:
    def __init__(self, service: Service, connections: Connections) -> None:
        self._service, self._keys, self._connections = service, service.keys, connections

    async def handle(self, name: str, _: object, context: Any) -> bytes:
        headers = {key.encode(): value.encode() for key, value in context.invocation_metadata() if type(value) is str}
        record = Record(Head("gRPC", f"/{SERVICE.full_name}/{name}", b"", headers), None)
        record.is_inference, trailers = name == "ModelInfer", [("x-request-id", record.id.decode())]
        try:
            if self._service.keeps_details or self._service.settings.access_log:
                record.client = context.peer().partition(":")[2].rpartition(":")[0]
            if self._keys.required and name not in _OPEN:
                self._keys.check(record.head.path, headers)
            if name in _ADMIN:
                self._keys.check_admin(headers)
            reply = await (self._infer(record, context) if record.is_inference else self._answer(name, context))
            self._connections.hold_until_sent(record, reply, context)
        except asyncio.CancelledError:
            if (left := context.time_remaining()) is not None and left < _DEADLINES_DIFFER_BY:
                record.status = 504
            raise
        except Exception as error:  # noqa: BLE001 - every failure gets a status
            record.status, _, message = self._service.explain(record, error)
            context.set_code(grpc.StatusCode[GRPC_CODES.get(record.status, "INTERNAL")])
            context.set_details(message)
            error.__traceback__ = None  # its frames hold the message, and would wait for the collector
            reply = b""
        else:
            record.status = 200
        finally:
            self._service.byte_budget.set_share(record, 0)
            self._service.observe([record])
        context.set_trailing_metadata(trailers)
        return reply

    async def _infer(self, record: Record, context: Any) -> bytes:
        answer: asyncio.Future[Reply | Exception] = asyncio.get_running_loop().create_future()
        call = GrpcCall(await self._connections.read(context), context.time_remaining())
        inference = infer(
            self._service, call, record, lambda result: None if answer.done() else answer.set_result(result)
        )
        try:
            result = await answer
        finally:
            inference.end(CallerLeftError())
        if isinstance(result, Exception):
            raise result
        return result[1]

    async def _answer(self, name: str, context: Any) -> bytes:
        try:
            request = message_class(f"{name}Request").FromString(await self._connections.read(context))
        except DecodeError as error:
            raise InvalidInputError(f"the message is not a {name}Request") from error
        return bytes(
            ParseDict(await self._fields(name, request), message_class(f"{name}Response")()).SerializeToString()
        )

    async def _fields(self, name: str, request: Any) -> dict[str, Any]:
        service = self._service
        match name:
            case "ServerLive":
                return {"live": True}
            case "ServerReady":
                return {"ready": _passes(service.check_ready)}
            case "ServerMetadata":
                return open_inference.server_metadata()
            case "ModelReady":
                return {
                    "ready": _passes(
                        partial(service.repository.model(request.name).check_ready, request.version or None)
                    )
                }
            case "RepositoryIndex":
                return {"models": open_inference.index(service, request.ready)}
            case "RepositoryModelLoad" | "RepositoryModelUnload":
                act: Callable[..., Awaitable[None]] = (
                    open_inference.load if name.endswith("Load") else open_inference.unload
                )
                await act(service, request.model_name, None, parameters_of(request))
                return {}
            case "ModelStatistics" if not request.name:
                return open_inference.statistics(service.repository.servables())
        async with (model := service.repository.model(request.name)).lend(request.version or None) as servable:
            if name == "ModelStatistics":
                return open_inference.statistics([servable] if request.version else model.servables())
            if name == "ModelConfig":
                return {"config": open_inference.configuration(servable)}
            return open_inference.model_metadata(service, servable)


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """gRPC's standard check. It says what `/readyz` does."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Check(self, request: Any, context: Any) -> Any:  # noqa: N802 - the protocol's name
        if (status := self._status(request.service)) == _HEALTH.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return _HEALTH(status=status)

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:  # noqa: N802
        last = None
        while not self._service.closed:
            if last != (last := self._status(request.service)):
                yield _HEALTH(status=last)
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    def _status(self, name: str) -> Any:
        if name not in ("", SERVICE.full_name):
            return _HEALTH.SERVICE_UNKNOWN
        return _HEALTH.SERVING if _passes(self._service.check_ready) else _HEALTH.NOT_SERVING


def _passes(check: Callable[[], None]) -> bool:
    with suppress(NotReadyError):
        check()
        return True
    return False
