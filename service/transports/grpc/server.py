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
from grpc_health.v1.health_pb2 import DESCRIPTOR as HEALTH_FILE
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection, reflection_pb2

from modelpool.runtime.core.errors import (
    InvalidInputError,
    LoadError,
    ModelpoolError,
    NotFoundError,
    NotReadyError,
    OverloadedError,
    TooLargeError,
)
from modelpool.service.access.byte_budget import SMALL
from modelpool.service.errors import GRPC_CODES, status_of
from modelpool.service.inference import open_inference
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Record
from modelpool.service.transports.grpc.batches import Batches, GrpcRequest
from modelpool.service.transports.grpc.connections import MAX_CALLS, Connections
from modelpool.service.transports.grpc.messages import POOL, SERVICE, message_class, parameters_of
from modelpool.service.transports.grpc.reads import MessageReader
from modelpool.service.transports.grpc.streams import MAX_STREAMS, InferStream

_OPEN = ("ServerLive", "ServerReady")
_ADMIN = ("RepositoryModelLoad", "RepositoryModelUnload")
_HEALTH_SERVICE = "grpc.health.v1.Health"
_WATCH_POLL_SECONDS = 0.2
_MAX_REFLECTION_CALLS = 128
_DEADLINES_DIFFER_BY = 0.05  # a client cancels at its own deadline, which comes a little before ours


async def start(service: Service) -> int:
    """Starts the gRPC server, and returns its port. It stops when the service closes."""
    settings = service.settings
    limits = {
        "max_receive_message_length": min(settings.max_body, 2**31 - 1),
        "max_send_message_length": -1,
        "max_concurrent_streams": MAX_CALLS,
        "http2.bdp_probe": 0,  # or gRPC would take in megabytes of every message before we ask for it
        "so_reuseport": 0,
    }
    server = grpc.aio.server(options=[(f"grpc.{name}", value) for name, value in limits.items()])
    connections = Connections(service.byte_budget, settings)
    calls = _Calls(service, connections)
    # Unary calls are registered as streams, because grpcio reads a stream's messages only when we ask.
    unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    services = {
        SERVICE.full_name: {one.name: unary(partial(calls.handle, one.name)) for one in SERVICE.methods}
        | {"ModelStreamInfer": stream(partial(_with_status, calls.infer_stream))},
        _HEALTH_SERVICE: {
            "Check": unary(partial(_with_status, calls.check_health)),
            "Watch": stream(partial(_with_status, calls.watch_health)),
        },
        reflection.SERVICE_NAME: {"ServerReflectionInfo": stream(partial(_with_status, calls.reflect))},
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*one) for one in services.items()])
    POOL.AddSerializedFile(HEALTH_FILE.serialized_pb)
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

    async def stop() -> None:
        calls.stop_reading_streams()
        await server.stop(service.repository.longest_timeout())

    service.before_closing.append(stop)
    return port


class _Calls:
    def __init__(self, service: Service, connections: Connections) -> None:
        self._service, self._keys, self._connections = service, service.keys, connections
        self._reader, self._batches = MessageReader(service.settings, connections), Batches(service)
        self._reflection = reflection.aio.ReflectionServicer([SERVICE.full_name, _HEALTH_SERVICE], POOL)
        self._reflection_slots = asyncio.Semaphore(_MAX_REFLECTION_CALLS)
        self._streams: set[InferStream] = set()

    async def handle(self, name: str, _: object, context: Any) -> bytes:
        headers = _headers_of(context)
        record = GrpcRequest("gRPC", f"/{SERVICE.full_name}/{name}", b"", headers, None)
        record.is_inference = name == "ModelInfer"
        try:
            if self._service.keeps_details or self._service.settings.access_log:
                record.client = _client_of(context)
            if self._keys.required and name not in _OPEN:
                self._keys.check(record.path, headers)
            if name in _ADMIN:
                self._keys.check_admin(headers)
            reply = await (self._infer(record, context) if record.is_inference else self._answer(name, context))
            self._service.byte_budget.set_share(record, 0)
            self._connections.hold_until_sent(reply, context)
        except asyncio.CancelledError:
            if (left := context.time_remaining()) is not None and left < _DEADLINES_DIFFER_BY:
                record.status = 504
            raise
        except Exception as error:  # noqa: BLE001 - every failure gets a status
            record.status, _, message = self._service.explain(record, error)
            error.__traceback__ = None  # its frames hold the message, and would wait for the collector
        else:
            record.status = 200
        finally:
            self._service.byte_budget.set_share(record, 0)
            self._service.observe([record])
        context.set_trailing_metadata(trailers := (("x-request-id", record.id.decode()),))
        if record.status != 200:
            await context.abort(_code(record.status), message, trailers)
        return reply

    async def infer_stream(self, context: Any) -> None:
        """An idle call can't be told from a slow message, so these are bounded by their number, and not by slots."""
        headers, path = _headers_of(context), f"/{SERVICE.full_name}/ModelStreamInfer"
        if self._keys.required:
            self._keys.check(path, headers)
        if len(self._streams) >= MAX_STREAMS:
            raise OverloadedError(f"{MAX_STREAMS} ModelStreamInfer calls are already open")
        new_record = partial(Record, "gRPC", path, b"", headers, _client_of(context))
        self._streams.add(stream := InferStream(self._service, new_record, partial(self._write, context)))
        try:
            await stream.serve(context)
        finally:
            self._streams.remove(stream)

    def stop_reading_streams(self) -> None:
        for stream in self._streams:
            if stream.reading:
                stream.reading.cancel()

    async def check_health(self, context: Any) -> bytes:
        """gRPC's standard check. It says what `/readyz` does."""
        if not await self._asks_about_this_server(context):
            raise NotFoundError("unknown service")
        self._connections.hold_until_sent(reply := self._health(), context)
        return reply

    async def watch_health(self, context: Any) -> None:
        is_known, last = await self._asks_about_this_server(context), b""
        while not self._service.closed:
            reply = self._health() if is_known else HealthCheckResponse(status="SERVICE_UNKNOWN").SerializeToString()
            if reply != last:
                await self._write(context, last := reply)
            await asyncio.sleep(_WATCH_POLL_SECONDS)

    async def reflect(self, context: Any) -> None:
        async def requests() -> AsyncIterator[Any]:
            while request := await self._read(context, reflection_pb2.ServerReflectionRequest):
                yield request

        if self._reflection_slots.locked():
            raise OverloadedError(f"{_MAX_REFLECTION_CALLS} reflection calls are already open")
        async with self._reflection_slots:
            async for reply in self._reflection.ServerReflectionInfo(requests(), context):
                await self._write(context, reply.SerializeToString())

    def _health(self) -> bytes:
        status = "SERVING" if _passes(self._service.check_ready) else "NOT_SERVING"
        return bytes(HealthCheckResponse(status=status).SerializeToString())

    async def _asks_about_this_server(self, context: Any) -> bool:
        return (await self._read_unary(context, HealthCheckRequest)).service in ("", SERVICE.full_name)

    async def _read(self, context: Any, kind: Any) -> Any:
        """The next message of a call other than inference, or None at the call's end."""
        if (message := await self._reader.read(context)) is None:
            return None
        if len(message) > SMALL:
            raise TooLargeError(f"a {kind.__name__} may have {SMALL} bytes")
        try:
            return kind.FromString(message)
        except DecodeError as error:
            raise InvalidInputError(f"the message is not a {kind.__name__}") from error

    async def _read_unary(self, context: Any, kind: Any) -> Any:
        """The call's one message. It reads to the call's end, so that the client can leave no more in our memory."""
        if (request := await self._read(context, kind)) is None:
            raise InvalidInputError("the call has no message")
        if await self._reader.read(context) is not None:
            raise InvalidInputError("the call has more than one message")
        return request

    async def _write(self, context: Any, reply: bytes) -> None:
        timer = self._connections.drop_later(context, self._service.settings.upload_timeout)
        try:
            await context.write(reply)
        finally:
            timer.cancel()

    async def _infer(self, request: GrpcRequest, context: Any) -> bytes:
        if (message := await self._reader.read(context)) is None:
            raise InvalidInputError("the call has no message")
        request.body, request.seconds_left = message, context.time_remaining()
        del message
        return await self._batches.infer(request)

    async def _answer(self, name: str, context: Any) -> bytes:
        request = await self._read_unary(context, message_class(f"{name}Request"))
        reply = ParseDict(await self._fields(name, request), message_class(f"{name}Response")())
        return bytes(reply.SerializeToString())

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
                model = service.repository.model(request.name)
                return {"ready": _passes(partial(model.check_ready, request.version or None))}
            case "RepositoryIndex":
                return {"models": open_inference.index(service, request.ready)}
            case "RepositoryModelLoad" | "RepositoryModelUnload":
                act = open_inference.load if name.endswith("Load") else open_inference.unload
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


async def _with_status(handler: Callable[[Any], Awaitable[Any]], _: object, context: Any) -> Any:
    """Runs a call that is not itself counted in the metrics."""
    try:
        return await handler(context)
    except ModelpoolError as error:
        (status, _), message = status_of(error) or (500, ""), str(error)
    return await context.abort(_code(status), message)


def _headers_of(context: Any) -> dict[bytes, bytes]:
    return {key.encode(): value.encode() for key, value in context.invocation_metadata() if type(value) is str}


def _client_of(context: Any) -> str:
    return str(context.peer().partition(":")[2].rpartition(":")[0])


def _code(status: int) -> Any:
    return grpc.StatusCode[GRPC_CODES.get(status, "INTERNAL")]


def _passes(check: Callable[[], None]) -> bool:
    with suppress(NotReadyError):
        check()
        return True
    return False
