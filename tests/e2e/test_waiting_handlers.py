"""Handlers that wait: async ones, `concurrency`, and the CPU budget."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import models
from support.server import assert_error, eventually, serving

# A call with the order "meet" returns only once eight are waiting at the same time.
ASYNC = """
import asyncio, os, time
import numpy as np

async def load(folder):
    global MEETING, SEEN
    MEETING, SEEN = asyncio.Barrier(8), []

async def before(order: str, x: list[float]) -> dict:
    if order == "meet":
        await MEETING.wait()
    if order == "refuse":
        raise ValueError("not that")
    if order == "crash":
        os._exit(3)
    if order == "block":
        time.sleep(99)
    try:
        await asyncio.sleep({"hang": 99, "dawdle": 2}.get(order, 0))
    except asyncio.CancelledError:
        SEEN.append("cancelled")
        raise
    return {"x": np.array([x]), "pid": os.getpid()}

def after(y: np.ndarray, pid: int) -> dict:
    return {"y": y[0], "pid": pid, "seen": len(SEEN)}
"""
PLAIN = """
import os, threading, time

MEETING, RUNNING = threading.Barrier(int(os.path.exists(os.path.dirname(__file__) + "/four")) * 3 + 1), []

def predict(order: str) -> dict:
    if order == "stop":
        next(iter([]))
    RUNNING.append(order)
    if order == "meet":
        MEETING.wait()
    time.sleep({"hang": 99, "dawdle": 2}.get(order, 0.01))
    while order.startswith("/") and not os.path.exists(order):
        open(order + " awaited", "w").close()
        time.sleep(0.02)
    running = len(RUNNING)
    RUNNING.remove(order)
    return {"running": running, "pid": os.getpid()}
"""
RANDOM = """
import numpy as np, sklearn
from helpers import NAME

def predict(order: str) -> dict:
    return {"name": NAME, "number": np.random.random()}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("waiting")
    files = {"async/handler.py": ASYNC, "plain/handler.py": PLAIN, "threads/handler.py": PLAIN, "threads/four": "4"}
    files["threads/model.toml"] = "concurrency = 4"
    for name in "ab":
        files |= {f"{name}/handler.py": RANDOM, f"{name}/helpers.py": f"NAME = {name!r}"}
    for name, text in files.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    models.save(models.scale(2), home / "async/model.onnx")
    models.save(models.slow(), home / "slow.onnx")
    with serving(home, "--trust-models", "--cpus", 1) as server:
        yield server


def ask(server, order, x=1, **options):
    return server.predict("async", {"order": order, "x": [x, x]}, **options)


def test_async_calls_overlap_in_one_worker_and_each_gets_its_own_answer(server):
    with ThreadPoolExecutor(17) as threads:
        refused = threads.submit(ask, server, "refuse")
        answers = [*threads.map(lambda x: ask(server, "meet", x, timeout=20).json()["outputs"], range(16))]
    assert [one["y"] for one in answers] == [[2 * x, 2 * x] for x in range(16)]
    assert len({one["pid"] for one in answers}) == 1
    assert_error(refused.result(), 400, "not that")
    assert ask(server, "", 3, trace=True).json()["outputs"]["y"] == [6, 6]
    assert server.get("/models/async/plan").is_success


def test_a_deadline_cancels_an_async_call_and_spares_its_neighbours(server):
    before = ask(server, "").json()["outputs"]
    with ThreadPoolExecutor(1) as threads:
        neighbour = threads.submit(ask, server, "dawdle")
        assert_error(ask(server, "hang", timeout=0.3), 504)
    assert neighbour.result().json()["outputs"] == before | {"seen": before["seen"] + 1}


def test_a_worker_that_crashes_or_whose_loop_is_blocked_is_replaced(server):
    pids = [ask(server, "").json()["outputs"]["pid"]]
    for order, status in (("crash", 500), ("block", 504)):
        assert_error(ask(server, order, timeout=0.5 if status == 504 else 20), status)
        eventually(lambda: pids[-1] not in [one.pid for one in server.workers()])
        pids.append(ask(server, "").json()["outputs"]["pid"])
    assert len(set(pids)) == 3


def test_concurrency_runs_that_many_plain_calls_and_no_more(server):
    with ThreadPoolExecutor(12) as threads:
        for name, most in (("threads", 4), ("plain", 1)):
            answers = threads.map(lambda name: server.outputs(name, {"order": "meet"}, timeout=20), [name] * 12)
            assert max(one["running"] for one in answers) == most
            assert_error(server.predict(name, {"order": "stop"}, timeout=20), 500)


def test_a_hung_thread_is_killed_only_after_its_neighbours_end(server):
    pid = server.outputs("threads", {"order": ""})["pid"]
    with ThreadPoolExecutor(1) as threads:
        neighbour = threads.submit(server.outputs, "threads", {"order": "dawdle"})
        time.sleep(0.1)
        assert_error(server.predict("threads", {"order": "hang"}, timeout=0.2), 504)
    assert neighbour.result()["pid"] == pid
    eventually(lambda: server.outputs("threads", {"order": ""})["pid"] != pid)


def test_a_plain_handler_that_waits_gives_up_the_only_cpu(server, tmp_path):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(server.outputs, "plain", {"order": str(tmp_path / "go")})
        eventually((tmp_path / "go awaited").exists)
        other = server.predict("slow", [3], timeout=10)
        (tmp_path / "go").touch()
    assert (other.json()["outputs"], waiting.result()["running"]) == ({"y": [3]}, 1)


def test_workers_of_one_parent_share_no_module_and_no_random_numbers(server):
    a, b = (server.outputs(name, {"order": ""}) for name in "ab")
    assert (a["name"], b["name"]) == ("a", "b")
    assert a["number"] != b["number"]
