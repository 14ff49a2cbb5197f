"""HTTP as clients other than httpx speak it."""

import socket
import urllib.error
import urllib.request

import pytest

from support.server import eventually, serving
from support.wire import connected, request

BODY = b'{"model": "int64", "inputs": [[%d]]}'


def post(number=1, *headers, version=b"1.1"):
    lines = [b"POST /predict HTTP/" + version, b"Host: localhost", b"Content-Length: %d" % len(BODY % number), *headers]
    return b"\r\n".join([*lines, b"", BODY % number])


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
    offer = (b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAE")
    wire.send(b"".join(post(number, *offer) for number in range(600)) + post(600))
    assert [wire.echoed() for _ in range(601)] == list(range(601))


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
    [
        (b"hello\r\n\r\n", 400),
        (post(1, b"Content-Length: 1"), 400),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 66_000, 413),
        (post(1, *[b"X-%d: %b" % (n, b"x" * 1000) for n in range(70)]), 413),
        (b"POST /predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n" + b"X: y\r\n" * 20_000, 413),
    ],
    ids=["not-http", "two-lengths", "endless-header", "long-headers", "endless-trailers"],
)
def test_broken_http_gets_the_error_shape(wire, request_bytes, status):
    wire.send(request_bytes)
    got, body = wire.reply()
    assert (got, set(body)) == (status, {"error", "code"})


def test_an_early_refusal_reaches_a_client_that_is_still_sending(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        direct.open(f"{server.url}/predict", bytes(30_000_000))
    assert (refusal.value.code, b"--max-body" in refusal.value.read()) == (413, True)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_half_closes_gets_its_replies(wire, chunked):
    wire.send(request("/models/slow/predict", b'{"inputs": [100000]}', chunked=chunked) + post(2))
    wire.socket.shutdown(socket.SHUT_WR)
    assert [wire.reply()[1]["outputs"]["y"] for _ in range(2)] == [[100000], [[2]]]
    assert wire.is_closed()


def test_a_client_that_leaves_behind_a_pipelined_request_is_noticed(server):
    before = server.metric("modelpool_requests_total", model="slow", status="499")
    with connected(server) as wire:
        wire.send(request("/models/slow/predict", b'{"inputs": [1000000000000]}') + post(1))
        server.get("/healthz")
        wire.send(post(2))
    eventually(lambda: server.metric("modelpool_requests_total", model="slow", status="499") == before + 1)


def test_head_is_answered_as_get_is(wire):
    for path in (b"/healthz", b"/readyz"):
        wire.send(b"HEAD %b HTTP/1.1\r\nHost: localhost\r\n\r\n" % path + post(3))
        assert (wire.reply("HEAD"), wire.echoed()) == ((200, None), 3)


def test_idle_connections_and_stalled_small_bodies_are_ended(zoo):
    with serving(zoo / "int64.onnx", "--keep-alive", 0.5, "--upload-timeout", 0.2) as server:
        with connected(server) as wire:
            wire.send(post(1))
            assert (wire.echoed(), wire.is_closed()) == (1, True)
        with connected(server) as wire:
            wire.send(post(1)[:-3])
            assert wire.reply()[0] == 408
