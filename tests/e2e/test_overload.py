import gzip
import json
import signal
import zlib
from contextlib import ExitStack

import httpx
import pytest

from support.server import assert_error, eventually, serving
from support.traffic import traffic

BODY = b'{"model": "int64", "inputs": [[7]]}'


def test_a_full_queue_refuses_and_callers_who_left_are_dropped(zoo):
    flags = ("--clones", 1, "--cpus", 2, "--batching", "off", "--max-queue", 3)
    with serving(zoo / "slow.onnx", f"quiet={zoo / 'slow.onnx'}", *flags) as server:
        with ExitStack() as callers:
            for _ in range(4):
                callers.enter_context(server.hanging("slow"))
            eventually(lambda: server.metric("modelpool_queue_depth", model="slow") == 3)
            assert_error(refusal := server.predict("slow", [1]), 429, "max_queue")
            assert refusal.headers["retry-after"]
            assert server.outputs("quiet", [5]) == {"y": [5]}
            assert server.get("/readyz").status_code == 200
        eventually(lambda: server.metric("modelpool_requests_total", model="slow", status="499") == 4)
        assert server.outputs("slow", [5]) == {"y": [5]}


def test_bodies_being_read_are_bounded_and_time_out(zoo):
    large = BODY + b" " * 600_000
    with serving(zoo / "int64.onnx", "--max-queue-bytes", "1MB", "--upload-timeout", 1.5) as server:
        with server.sending("/predict", large, length=700_000) as stalled:
            eventually(lambda: server.metric("modelpool_held_body_bytes") == len(large))
            assert_error(server.post("/predict", content=large), 429, "--max-queue-bytes")
            assert server.post("/predict", content=BODY).is_success
            reply = stalled.getresponse()
            assert (reply.status, reply.will_close) == (408, True)
            assert "--upload-timeout" in json.load(reply)["error"]
        assert server.post("/predict", content=large).is_success


@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_bodies(server, coding, pack):
    def post(content):
        return server.post(
            "/predict", content=content, headers={"content-encoding": coding.upper(), "accept-encoding": coding}
        )

    reply = post(pack(BODY))
    assert (reply.headers["content-encoding"], reply.json()["outputs"]) == (coding, {"y": [[7]]})
    assert post(pack(BODY.ljust(2_000_000))).is_success
    assert_error(post(pack(BODY.ljust(2_000_001))), 413, "--max-body")
    assert_error(post(pack(BODY)[:-5]), 400, "cut short")
    assert_error(post(BODY), 400, f"not valid {coding}")


def test_sigterm_loses_no_accepted_request(zoo):
    def ask():
        try:
            return server.outputs("slow", [20_000])
        except httpx.ConnectError:
            return None

    with (
        serving(zoo / "slow.onnx", "--shutdown-grace", 1, "--batching", "off") as server,
        server.sending("/predict", b'{"inputs": [2000000]}') as long_call,
        traffic(ask) as answers,
    ):
        eventually(lambda: answers)
        server.process.terminate()
        eventually(lambda: server.get("/readyz").status_code == 503)
        assert server.outputs("slow", [3]) == {"y": [3]}
        assert json.load(long_call.getresponse())["outputs"] == {"y": [2000000]}
        assert server.process.wait(30) == 0
    assert all(answer in (None, {"y": [20_000]}) for answer in answers)


def test_ctrl_c_waits_for_nothing(zoo):
    with serving(zoo / "slow.onnx", "--shutdown-grace", 100, "--timeout", 100) as server, server.hanging("slow"):
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
