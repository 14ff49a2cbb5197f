"""Lets direct requests in, and sends the replies of those that were answered together."""

from collections.abc import Sequence

from modelpool.service.dialects.call import JSON_TYPE, Reply
from modelpool.service.errors import CallerLeftError
from modelpool.service.formats.compression import is_worth_compressing
from modelpool.service.inference.turn import Turn
from modelpool.service.transports.http.direct import Direct
from modelpool.service.transports.http.gateway import Gateway, as_headers

_ONLY_JSON = [JSON_TYPE]


class Batches:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._turn = gateway, Turn(gateway.service, self)

    def add(self, request: Direct) -> None:
        try:
            self._gateway.admit(request)
        except Exception as error:  # noqa: BLE001 - every failure gets the one error shape
            self._gateway.respond(request, error)
        else:
            self._turn.add(request)

    def infer_alone(self, request: Direct) -> None:
        try:
            if request.connection.hung_up:
                raise CallerLeftError
            inference = self._gateway.infer(request, request.route, request.body)
        except Exception as error:  # noqa: BLE001 - every failure gets the one error shape
            self._gateway.respond(request, error)
        else:
            if inference.is_open:
                request.inference = inference

    def respond_to_all(self, requests: Sequence[Direct], results: Sequence[Reply | Exception]) -> None:
        """Where nothing sets a request apart, its reply's head differs from the others' only in two values."""
        remarks, plain, messages = requests[0].remarks, [], []
        shared = requests[0].connection.plain_head(200, [JSON_TYPE, *as_headers(remarks)]).replace(b"%", b"%%")
        template = shared + b"\r\nx-request-id: %b\r\ncontent-length: %d\r\n\r\n%b"
        for request, reply in zip(requests, results, strict=True):
            connection = request.connection
            if connection.hung_up or connection.transport.is_closing():
                self._gateway.respond(request, CallerLeftError())
            elif (
                isinstance(reply, Exception)
                or reply[0] != _ONLY_JSON
                or connection.closing
                or connection.sent_early
                or not request.keep_alive
                or request.origin_headers
                or request.held_bytes
                or request.remarks is not remarks
                or is_worth_compressing(reply[1], request.headers)
            ):
                self._gateway.respond(request, reply)
            else:
                request.status = 200
                connection.end_request()
                plain.append(request)
                messages.append((connection.transport, template % (request.id, len(reply[1]), reply[1])))
        self._gateway.observe(plain)
        # Writes come last and together, since each one leaves the processor's caches cold.
        for transport, message in messages:
            transport.write(message)
