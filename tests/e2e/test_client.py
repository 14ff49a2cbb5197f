import asyncio
import sys
import threading

import numpy as np
import pytest

from modelpool.runtime import DeadlineExceededError, InvalidInputError, NotFoundError, NotReadyError, OverloadedError
from modelpool.service import Client, UnreachableError
from support import models
from support.programs import call
from support.server import eventually, free_port, serving


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


def test_arrays_go_in_and_out(client):
    a, b = np.float32([[1, 2]]), np.float64([[3, 5]])
    answer = client.predict("two_inputs", {"a": a, "b": b}, outputs=["diff"], version=1)
    np.testing.assert_equal(dict(answer), {"diff": np.float32([[-2, -3]])})
    assert (answer.model, answer.version, answer.trace_id) == ("two_inputs", "1", None)
    assert client.predict("café au lait", a).model == "café au lait"
    assert client.predict("int64", [[2**62 + 1, 1.0]])["y"].tolist() == [[2**62 + 1, 1]]
    assert client.predict("string", np.array([["é", ""]], object))["y"].tolist() == [["é", ""]]


def test_records_are_typed(client):
    assert client.metadata("café au lait").inputs[0].shape == [-1, 2]
    trace = client.trace(client.predict("dense", np.ones((1, 64), np.float32), trace=True).trace_id)
    assert [one.operator_name for one in trace.operators] == [one.operator_name for one in client.plan("dense")]
    assert client.traces("dense")[0].id == trace.id
    assert client.shrink("dense").resident_bytes_after > 0
    assert "dense" in [row.name for row in client.models()]


def test_errors_are_exceptions(client):
    with pytest.raises(InvalidInputError, match=r"expected shape \[-1, 64\]"):
        client.predict("dense", np.ones((1, 3)))
    with pytest.raises(NotFoundError, match="did you mean"):
        client.metadata("dens")
    with pytest.raises(DeadlineExceededError):
        client.predict("slow", np.int64([10**12]), timeout=0.1)
    with pytest.raises(UnreachableError), Client(f"127.0.0.1:{free_port()}") as nobody:
        nobody.models()


def test_it_retries_within_its_deadline(tmp_path):
    path, one = models.save(models.slow(), tmp_path / "slow.onnx"), np.int64([1])
    with serving(path, "--clones", 1, "--max-queue", 1, "--batching", "off") as server, Client(server.url) as client:
        client.unload("slow")
        with pytest.raises(NotReadyError):
            client.predict("slow", one, timeout=0.3)
        threading.Timer(0.3, client.load, ["slow"]).start()
        assert client.predict(None, one)["y"] == 1
        with server.hanging("slow") as running, server.hanging("slow") as waiting:
            eventually(lambda: server.meta("slow")["pool"]["queued"])
            with pytest.raises(OverloadedError):
                client.predict("slow", one, timeout=0.9)
            threading.Timer(0.3, lambda: (running.close(), waiting.close())).start()
            assert client.predict("slow", one)["y"] == 1
        assert server.metric("modelpool_requests_total", status="429") >= 2


def test_the_async_recipe(client):
    async def many():
        return await asyncio.gather(*(asyncio.to_thread(client.predict, "int32", np.int32([[n]])) for n in range(16)))

    assert [answer["y"].item() for answer in asyncio.run(many())] == list(range(16))


def test_importing_it_loads_no_engine_and_no_server():
    loaded = call(sys.executable, "-c", "import sys; from modelpool.service import Client; print(*sys.modules)").split()
    assert {"onnxruntime", "onnx", "fastapi", "uvicorn"}.isdisjoint(loaded)


def test_it_imports_without_what_windows_lacks():
    script = """if True:
        import ctypes, httpx, multiprocessing.connection, platformdirs, psutil, pydantic_settings, signal, sys
        sys.modules.update(fcntl=None, uvloop=None, resource=None)
        sys.platform, ctypes.CDLL = "win32", None
        del signal.SIGKILL, signal.SIGIO
        from modelpool.runtime import InvalidInputError
        from modelpool.service import Client
    """
    call(sys.executable, "-c", script)
