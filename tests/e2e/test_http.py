"""HTTP as clients other than httpx speak it."""

import json
import socket
from contextlib import contextmanager
from http.client import HTTPResponse

import pytest

BODY = b'{"model": "int64", "inputs": [[%d]]}'


def post(number=1, *headers, version=b"1.1"):
    lines = [b"POST /predict HTTP/" + version, b"Host: localhost", b"Content-Length: %d" % len(BODY % number), *headers]
    return b"\r\n".join([*lines, b"", BODY % number])


class Wire:
    def __init__(self, connection):
        self.send, self.stream = connection.sendall, connection.makefile("rb")
        self.stream.close = lambda: None  # each reply closes the stream that it read

    def makefile(self, _):
        return self.stream

    def reply(self, method=None):
        reply = HTTPResponse(self, method=method)
        reply.begin()
        return reply.status, json.loads(reply.read() or "null")

    def echoed(self):
        return self.reply()[1]["outputs"]["y"][0][0]

    def is_closed(self):
        return self.stream.read(1) == b""


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Wire(connection)


@pytest.fixture
def wire(server):
    with connected(server) as wire:
        yield wire


def test_pipelined_requests_are_answered_in_order(wire):
    wire.send(b"".join(map(post, range(50))))
    assert [wire.echoed() for _ in range(50)] == list(range(50))


def test_a_request_may_arrive_a_byte_at_a_time(wire):
    for byte in post(7):
        wire.send(bytes([byte]))
    assert wire.echoed() == 7


def test_a_chunked_body(wire):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in ((BODY % 3)[:9], (BODY % 3)[9:], b""))
    wire.send(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks)
    assert wire.echoed() == 3


def test_a_client_that_waits_to_be_asked_for_its_body(wire):
    head, body = post(4, b"Expect: 100-continue").split(b"\r\n\r\n")
    wire.send(head + b"\r\n\r\n")
    assert wire.stream.readline() + wire.stream.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.send(body)
    assert wire.echoed() == 4


def test_an_offer_of_http2_is_passed_over(wire):
    wire.send(post(5, b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAE") + post(6))
    assert [wire.echoed(), wire.echoed()] == [5, 6]


@pytest.mark.parametrize("request_bytes", [post(8, b"Connection: close"), post(8, version=b"1.0")])
def test_the_connection_closes_when_asked(wire, request_bytes):
    wire.send(request_bytes)
    assert wire.echoed() == 8
    assert wire.is_closed()


def test_a_refused_body_is_skipped(wire):
    wire.send(
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3000000\r\n\r\n" + bytes(3_000_000) + post(9)
    )
    assert wire.reply()[0] == 413
    assert wire.echoed() == 9


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [(b"hello\r\n\r\n", 400), (post(1, b"Content-Length: 1"), 400), (b"GET / HTTP/1.1\r\nX: " + b"x" * 66_000, 413)],
    ids=["not-http", "two-lengths", "endless-header"],
)
def test_broken_http_gets_the_error_shape(wire, request_bytes, status):
    wire.send(request_bytes)
    got, body = wire.reply()
    assert (got, set(body)) == (status, {"error", "code"})
