"""Takes `ModelInfer` calls to the inference path, together where they arrive together."""

import asyncio
from collections.abc import Sequence

from modelpool.service.dialects.call import Reply, Target
from modelpool.service.errors import CallerLeftError
from modelpool.service.inference.infer import Inference, infer
from modelpool.service.inference.merged import Request
from modelpool.service.inference.state import Service
from modelpool.service.inference.turn import Turn
from modelpool.service.transports.grpc.call import GrpcCall

_PATIENCE = 12  # grpcio accepts one call at a time, over several turns of the event loop


class GrpcRequest(Request):
    route = GrpcCall, Target()
    answer: asyncio.Future[Reply | Exception] | None
    seconds_left: float | None
    inference: Inference | None = None

    def respond(self, result: Reply | Exception) -> None:
        if self.answer and not self.answer.done():
            self.answer.set_result(result)


class Batches:
    def __init__(self, service: Service) -> None:
        self._service, self._turn = service, Turn(service, self, _PATIENCE)

    async def infer(self, request: GrpcRequest) -> bytes:
        """grpcio cancels this at the call's deadline."""
        answer: asyncio.Future[Reply | Exception] = asyncio.get_running_loop().create_future()
        request.answer = answer
        self._turn.add(request)
        try:
            result = await answer
        finally:
            del answer
            request.answer = None  # an error's traceback refers back to the request
            if inference := request.inference:
                request.inference = None
                inference.end(CallerLeftError())
        if isinstance(result, Exception):
            raise result
        return result[1]

    def infer_alone(self, request: GrpcRequest) -> None:
        if request.answer and not request.answer.done():
            call = GrpcCall(Target(), b"", {}, request.body)
            call.seconds_left, request.body = request.seconds_left, b""  # the call frees it once it is parsed
            request.inference = infer(self._service, call, request, request.respond)

    def respond_to_all(self, requests: Sequence[GrpcRequest], results: Sequence[Reply | Exception]) -> None:
        for request, result in zip(requests, results, strict=True):
            request.respond(result)
