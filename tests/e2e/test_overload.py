import gzip
import io
import json
import signal
import socket
import zlib
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from support.server import assert_error, eventually, npy, npz, serving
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


@pytest.mark.slow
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


def test_gzip_that_is_only_offered_is_used_where_it_pays(server):
    noise = np.random.default_rng(0).random((100, 100), np.float32)

    def coding(array, **headers):
        headers |= {"content-type": "application/x-npy", "accept": "application/x-npz", "accept-encoding": "gzip"}
        return server.post("/predict?model=float32", content=npy(array), headers=headers).headers.get(
            "content-encoding"
        )

    assert [coding(noise), coding(noise[:1, :1]), coding(noise * 0)] == [None, None, "gzip"]


def test_a_reply_that_is_too_large_for_json(server):
    assert_error(server.predict("expanding", [17_000_000]), 413, "application/x-npz")
    reply = server.post(
        "/predict?model=expanding", json={"inputs": [17_000_000]}, headers={"accept": "application/x-npy"}
    )
    assert np.load(io.BytesIO(reply.content)).shape == (17_000_000,)


def test_a_packed_body_counts_at_its_unpacked_size(zoo):
    packed, headers = npz(x=np.zeros((1, 100_000), np.int64)), {"content-type": "application/x-npz"}
    with serving(zoo / "int64.onnx", "--max-queue-bytes", "1MB") as server:
        with server.sending("/predict", BODY + b" " * 600_000, length=700_000):
            eventually(lambda: server.metric("modelpool_held_body_bytes"))
            assert_error(server.post("/predict", content=packed, headers=headers), 429, "--max-queue-bytes")
        eventually(lambda: server.post("/predict", content=packed, headers=headers).is_success)


def test_replies_that_nobody_reads_are_counted_and_time_out(zoo):
    with (
        serving(zoo / "expanding.onnx", "--max-queue-bytes", "20MB", "--upload-timeout", 2) as server,
        server.sending("/predict", b'{"inputs": [2000000]}'),
    ):
        eventually(lambda: server.metric("modelpool_requests_total", status="200"))
        assert_error(server.predict("expanding", [1_000_000]), 429, "--max-queue-bytes")
        assert server.predict("expanding", [10]).is_success
        eventually(lambda: not server.metric("modelpool_held_body_bytes"))
        assert server.predict("expanding", [1_000_000]).is_success


def test_sigterm_is_not_held_up_by_clients_that_stall(zoo):
    with (
        serving(zoo / "expanding.onnx", "--shutdown-grace", 0, "--timeout", 2, "--upload-timeout", 600) as server,
        server.sending("/predict", b'{"inputs": [2000000]}'),
        server.sending("/predict", b"{", length=1_000_000),
    ):
        eventually(lambda: server.metric("modelpool_requests_total", status="200"))
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_sigterm_during_a_download():
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(30)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        with serving("hf://org/repo/model.onnx", env=env, wait=False) as server, hub.accept()[0]:
            server.process.terminate()
            assert server.process.wait(30) == 0  # by a handler, without which process 1 would ignore it
