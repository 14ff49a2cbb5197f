"""When a user's `handler.py` is loaded, reloaded, held back or refused."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import models
from support.around_handler import AROUND, DOUBLE, ROW, around
from support.files import put
from support.server import assert_error, eventually, serving
from support.traffic import traffic

COUNTER = """
import os, time

calls = 0

def predict(caller: str) -> dict:
    global calls
    calls += 1
    time.sleep(1.5 if caller == "impatient" else 0.01)
    with open(os.environ["CALLERS"], "a") as file:
        print(caller, file=file)
    return {"calls": calls}
"""


def test_code_runs_only_by_consent(tmp_path):
    put(around(tmp_path / "ours", 1) / "handler.py", f"open({str(tmp_path / 'ran')!r}, 'w')\n{AROUND}")
    put(
        around(tmp_path / "theirs", 1) / "handler.py",
        "class EndpointHandler:\n    def before(self): ...\ndef predict(x): ...",
    )
    put(around(tmp_path / "star", 1) / "handler.py", "from utils import *")
    put(tmp_path / "star/utils.py", AROUND)
    (around(tmp_path / "wide", 1) / "handler.py").write_text(AROUND, "utf-16")
    with serving(tmp_path) as server:
        for name in ("ours", "theirs", "star", "wide"):
            assert_error(server.predict(name, {"x": [[1]]}), 503, "--trust-models")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_edits_are_swapped_in_and_broken_ones_leave_the_last_good_one(tmp_path):
    home = around(tmp_path / "one", 1)
    broken = {
        AROUND.replace("def after", "deff after"): "handler.py, line 15: SyntaxError",
        AROUND.replace("* SCALE", "* SCAEL"): "handler.py, line 13: NameError",
        AROUND.replace("name.upper()", "{}[name]"): "handler.py, line 13: KeyError",
        "": "defines no",
    }
    with serving(home, "--trust-models", "--poll-interval", "0.05", "--clones", "1") as server:
        with traffic(lambda: server.outputs("one", ROW)["gain"][1]) as answers:
            for offset, (text, cause) in enumerate(broken.items(), 2):
                put(home / "handler.py", text)
                eventually(lambda: cause in server.get("/models").text)  # noqa: B023
                put(home / "handler.py", AROUND)
                put(home / "utils.py", f"OFFSET = {offset}")
                eventually(lambda: server.outputs("one", ROW)["gain"][1] == 14 + 2 * offset)  # noqa: B023
        assert set(np.unique(answers)) <= {16, 18, 20, 22, 24}


def test_a_handler_sees_each_request_once_and_in_one_process(tmp_path):
    put(path := tmp_path / "counter/handler.py", COUNTER)
    flags = "--trust-models", "--cpus", 2, "--poll-interval", 0.05
    with serving(path.parent, *flags, env={"CALLERS": str(tmp_path / "callers")}) as server:
        with ThreadPoolExecutor(10) as threads:
            counts = [*threads.map(lambda _: server.outputs("counter", "a caller")["calls"], range(50))]
        assert sorted(counts) == [*range(1, 51)]
        put(path, COUNTER + "# edited")
        eventually(lambda: server.metric("modelpool_loads_total", outcome="loaded") == 2)
        assert (tmp_path / "callers").read_text().count("a caller") == 50
        assert server.outputs("counter", "a caller") == {"calls": 1}
        with server.sending("/predict", b'{"inputs": "impatient"}'):  # a caller who leaves wipes nothing
            eventually(lambda: server.metric("modelpool_queue_depth") == 0 and server.get("/healthz").is_success)
        assert server.outputs("counter", "a caller") == {"calls": 3}


def test_sigterm_during_a_load_is_a_clean_exit(tmp_path):
    put(tmp_path / "slow/handler.py", "import time\ntime.sleep(60)\ndef predict(x: float): ...")
    with serving(tmp_path, "--trust-models", wait=False) as server:
        eventually(lambda: server.get("/healthz").is_success)
        server.process.terminate()
        assert (server.process.wait(30), server.log) == (0, "")


def test_no_version_answers_without_the_handler_that_all_of_them_shared(tmp_path):
    for version in (1, 2):
        models.save(models.build(DOUBLE), tmp_path / f"m/{version}/model.onnx")
    put(tmp_path / "m/handler.py", "def after(y): return {'y': y + 100}")
    with serving(tmp_path, "--trust-models", "--poll-interval", 0.05) as server:
        (tmp_path / "m/handler.py").unlink()
        eventually(lambda: "lacks handler.py" in server.get("/models").text)
        assert_error(server.post("/models/m/rollback"), 409, "lacks handler.py")
        put(tmp_path / "m/model.toml", "version = 1")
        eventually(lambda: server.states("m").get("1") == "failed")
        assert server.outputs("m", [[1]]) == {"y": [[102]]}


def test_a_copied_version_waits_for_its_own_handler_and_the_files_that_it_names(tmp_path):
    code = """from pathlib import Path
def after(y):
    return {"y": y + sum(float(one.read_text()) for one in Path(__file__).parent.glob("k.txt"))}"""
    models.save(models.build(DOUBLE), tmp_path / "m/1/model.onnx")
    shared = "def after(y): return {'y': -y}"
    for name, text in {"handler.py": shared, "1/handler.py": code, "1/k.txt": "10", "2/.whole": ""}.items():
        put(tmp_path / "m" / name, text)
    with serving(tmp_path, "--trust-models", "--poll-interval", 0.05) as server:
        models.save(models.build(DOUBLE), tmp_path / "m/2/model.onnx")
        for name, text in {"handler.py": code, "k.txt": "20"}.items():
            eventually(lambda: f"lacks {name}" in server.get("/models").text)  # noqa: B023
            assert server.outputs("m", [[1]]) == {"y": [[12]]}
            put(tmp_path / "m/2" / name, text)
        eventually(lambda: server.outputs("m", [[1]]) == {"y": [[22]]})


@pytest.mark.slow
def test_writes_that_would_be_lost_or_would_never_settle_are_refused(tmp_path):
    database = "import sqlite3\ndef load(folder): sqlite3.connect(folder / 's.db')\ndef predict(x: int): ..."
    put(tmp_path / "database/handler.py", database)
    audit = f"def predict(x: int):\n    open({str(tmp_path / 'audit/calls')!r}, 'a').write('x')\n    return {{'y': x}}"
    put(tmp_path / "audit/handler.py", audit)
    put(tmp_path / "yearly/2024/k.txt", "7")
    yearly = "from pathlib import Path\ndef predict(x: int): return {'y': len([*Path(__file__).parent.glob('*/*')])}"
    put(tmp_path / "yearly/handler.py", yearly)
    with serving(tmp_path, "--trust-models", "--poll-interval", 0.05) as server:
        assert_error(server.predict("database", 1), 503, "PermissionError")
        eventually(lambda: "changed during each load" in server.get("/models").text)
        assert server.outputs("yearly", 1) == {"y": 1}
