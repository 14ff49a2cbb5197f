"""A user's `handler.py`, through a running server."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import models, tasks
from support.samples import images
from support.server import assert_error, eventually, serving
from support.traffic import traffic

DOUBLE = "(float[N, 1] x) => (float[N, 1] y) { y = Add(x, x) }"
AROUND = """
from pathlib import Path
import numpy as np
from utils import OFFSET

def load(folder):
    global SCALE
    SCALE = float((folder / "scale.txt").read_text()) * float(Path(__file__).with_name("scale.txt").read_text())

def before(amount: list[float], country: list[str], fee: float = 0.0) -> dict:
    if min(amount) < 0:
        raise ValueError("an amount can't be negative")
    return {"x": np.array(amount)[:, None] * SCALE + OFFSET + fee, "shout": [name.upper() for name in country]}

def after(y: np.ndarray, amount: list[float], shout: list[str]) -> dict:
    return {"gain": y[:, 0] - amount, "country": shout}
"""
MISCHIEF = """
import os, re, sys

def predict(order: str) -> dict:
    print("heard", order)
    if order == "hang":
        re.match("(a+)+b", "a" * 99)
    if order == "crash":
        os._exit(3)
    if order == "exit":
        sys.exit()
    if order == "raise":
        raise KeyError("a secret")
    return {"echo": order}
"""
BRIEF = """
import os, time

def predict(orders: list[str]) -> dict:
    with open(os.environ["CALLERS"], "a") as file:
        print(*orders, file=file)
    time.sleep({"hang": 99, "dawdle": 0.4}.get(orders[0], 0))
    if orders == ["crash"]:
        os._exit(3)
    if orders == ["refuse"]:
        raise ValueError("not that")
    return {"echo": orders, "count": len(orders)}
"""
OBJECTS = """
from pydantic import BaseModel

class Order(BaseModel):
    item: str
    count: int

def predict(orders: list[Order]) -> dict:
    return {"lines": [[{"item": order.item}] * order.count for order in orders], "total": sum(o.count for o in orders)}
"""
RULES = """
from typing import Literal
from pydantic import Field
from helpers import load, state

def predict(size: Literal["s", "m"], share: float = Field(0.5, gt=0)) -> dict:
    return {"share": share * state["factor"]}
"""
LOOKUP = """
from typing import Annotated
from pydantic import Field

def predict(country: Annotated[list[str], Field(examples=[["FR"]])], year: int = Field(examples=[2024])) -> dict:
    return {"rate": [{("FR", 2024): 0.2}[one, year] for one in country]}
"""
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
ON_A_TASK = (
    'def after(label: list[str], prefix: str = "is ") -> dict:\n    return {"verdict": [prefix + one for one in label]}'
)
ROW = {"amount": [1.5, 2], "country": ["de", "fr"]}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_name(".part")).write_bytes(text.encode())
    os.replace(partial, path)  # noqa: PTH105


def around(home, offset):
    models.save(models.build(DOUBLE), home / "model.onnx")
    for name, text in {"utils.py": f"OFFSET = {offset}", "scale.txt": "2", "handler.py": AROUND}.items():
        write(home / name, text)
    return home


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("handlers")
    around(home / "one", 1)
    write(around(home / "ten", 10) / "handler.py", "\ufeff" + AROUND.replace("\n", "\r\n"))
    write(around(home / "apart", 1) / "model.toml", "isolate = true")
    write(home / "brief/handler.py", BRIEF)
    write(home / "brief/model.toml", "timeout = 1\nclones = 2")
    write(home / "mischief/handler.py", MISCHIEF)
    write(home / "mischief/model.toml", "clones = 2")
    write(home / "rules/handler.py", RULES)
    write(home / "rules/helpers.py", "state = {}\ndef load(folder): state['factor'] = 2")
    write(home / "lookup/handler.py", LOOKUP)
    write(home / "objects/1/handler.py", OBJECTS)
    write(tasks.image_classifier(home / "see") / "handler.py", ON_A_TASK)
    models.save(models.build(DOUBLE), home / "lone.onnx")
    write(home / "lone.handler.py", "import numpy as np\ndef before(x: np.ndarray):\n    x += 1\n    return {'x': x}")
    callers = tmp_path_factory.mktemp("callers") / "log"
    with serving(home, "--trust-models", "--cpus", "2", env={"CALLERS": str(callers)}) as server:
        server.callers = callers
        yield server


def test_annotations_give_the_inputs_and_each_model_has_its_own_modules(server):
    assert server.outputs("one", ROW) == {"gain": [12.5, 16], "country": ["DE", "FR"]}
    assert server.outputs("ten", ROW | {"fee": 1})["gain"] == [32.5, 36]
    meta = server.meta("one")
    assert [(one["name"], one["dtype"], one["shape"], one["optional"]) for one in meta["inputs"]] == [
        ("amount", "float64", [-1], False),
        ("country", "string", [-1], False),
        ("fee", "float64", [], True),
    ]
    assert ([one["name"] for one in meta["outputs"]], list(meta["methods"])) == (
        ["gain", "country"],
        ["forward", "predict"],
    )
    assert server.outputs("one", {"x": [[2]]}, method="forward") == server.outputs("lone", [[1]]) == {"y": [[4]]}
    assert_error(server.predict("one", {"amount": ["1"], "country": ["de"]}), 400, '"amount"')
    assert_error(server.predict("one", ROW | {"amount": [-1, 1]}), 400, "an amount can't be negative")
    assert_error(server.predict("one", ROW, outputs=["gian"]), 400, 'did you mean "gain"')
    for name in ("one", "mischief", "objects", "see", "lone"):
        assert server.post("/predict", content=server.get(f"/models/{name}/example").content).is_success


def test_every_dialect_reaches_a_handler(server):
    headers = {"content-type": "text/csv", "accept": "text/csv"}
    reply = server.post("/models/one/predict?keep=id", content="id;Country;amount\n07;de;1,5\n", headers=headers)
    assert reply.text.split() == ["id,gain,country", "07,12.5,DE"]
    reply = server.post("/v1/models/one:predict", json={"instances": [{"amount": 2, "country": "fr"}]})
    assert reply.json() == {"predictions": [{"gain": 16, "country": "FR"}]}
    tensors = [
        {"name": name, "datatype": kind, "shape": [2], "data": ROW[name]}
        for name, kind in (("amount", "FP32"), ("country", "BYTES"))
    ]
    outputs = server.post("/v2/models/one/infer", json={"inputs": tensors}).json()["outputs"]
    assert [(one["datatype"], one["data"]) for one in outputs] == [("FP64", [12.5, 16]), ("BYTES", ["DE", "FR"])]
    label = server.post("/models/see/predict?method=classify", content=images()["jpeg"]).json()["outputs"]["label"][0]
    assert server.post("/models/see/predict", content=images()["jpeg"]).json()["outputs"] == {
        "verdict": [f"is {label}"]
    }


def test_constraints_are_enforced(server):
    assert server.outputs("rules", {"size": "m"}) == {"share": 1}
    assert_error(server.predict("rules", {"size": "xl"}), 400, "'s' or 'm'")
    assert_error(server.predict("rules", {"size": "s", "share": -1}), 400, "greater than 0")


def test_stated_examples_replace_made_up_values(server):
    example = server.get("/models/lookup/example")
    assert example.json()["inputs"] == {"country": ["FR"], "year": 2024}
    assert server.post("/predict", content=example.content).json()["outputs"] == {"rate": [0.2]}


def test_objects_go_in_and_out(server):
    orders, expected = [{"item": "tea", "count": 2}, {"item": "jam", "count": 0}], [[{"item": "tea"}] * 2, []]
    assert (
        server.outputs("objects", {"orders": orders})
        == server.outputs("objects", orders)
        == {"lines": expected, "total": 2}
    )
    tensor = {"name": "orders", "datatype": "BYTES", "shape": [2], "data": [*map(json.dumps, orders)]}
    assert [
        *map(
            json.loads, server.post("/v2/models/objects/infer", json={"inputs": [tensor]}).json()["outputs"][0]["data"]
        )
    ] == expected
    assert_error(server.predict("objects", [{"item": "tea"}]), 400, "0.count: Field required")


@pytest.mark.parametrize(("model", "is_batched"), [("one", False), ("apart", True)])
def test_the_model_is_batched_between_the_functions_unless_the_worker_runs_it(server, model, is_batched):
    requests = [{"amount": [number], "country": ["x"]} for number in range(40)]
    before = server.metric("modelpool_batch_size_sum", model=model)
    for _ in range(4):
        assert [one["gain"] for one in server.at_once(model, requests)] == [[7 * number + 2] for number in range(40)]
    assert (server.meta(model)["pool"]["largest_batch"] > 1) == is_batched
    assert server.metric("modelpool_batch_size_sum", model=model) == before + 160
    trace = server.get(f"/traces/{server.predict(model, ROW, trace=True).json()['trace_id']}").json()
    assert [one["name"] for one in trace["stages"] if "queue" not in one["name"]] == [
        "decode",
        "before",
        "run",
        "after",
        "encode",
    ]


@pytest.mark.parametrize("order", ["crash", "exit", "raise"])
def test_a_failure_harms_no_other_request(server, order):
    orders = [order if number == 10 else f"n{number}" for number in range(20)]
    server.at_once("mischief", ["warm"] * 30)
    replies = server.at_once("mischief", orders)
    failed = replies.pop(10)
    assert replies == [{"echo": one} for one in orders if one != order]
    assert (failed["code"], "secret" in failed["error"], failed["error"].split()[-1] in server.log) == (
        "internal",
        False,
        True,
    )
    assert {"crash": "exit status 3", "exit": "SystemExit", "raise": 'handler.py", line 13'}[order] in server.log
    assert "heard" in server.log


@pytest.mark.parametrize(
    ("order", "code"),
    [("crash", "internal"), ("refuse", "invalid_input"), ("hang", "deadline_exceeded"), ("dawdle", None)],
)
def test_each_of_a_batch_of_calls_runs_once_and_has_its_own_outcome(server, order, code):
    orders = [[order] if number == 5 else [f"n{number}"] * (1 + number % 3) for number in range(14)]
    for _ in range(6):  # until calls are known to be brief again
        server.at_once("brief", [["warm"]] * 30)
    server.callers.write_text("")
    replies = server.at_once("brief", orders)
    assert replies.pop(5).get("code") == code
    assert replies == [{"echo": one, "count": len(one)} for one in orders if one != [order]]
    assert sorted(server.callers.read_text().splitlines()) == sorted(map(" ".join, orders))


def test_a_hang_ends_at_the_deadline_and_holds_up_nobody(server):
    server.at_once("mischief", ["warm"] * 30)
    with ThreadPoolExecutor(24) as threads:
        for _ in range(2):  # by when both workers would be lost, unless they are replaced
            asked = [
                threads.submit(server.predict, "mischief", one, timeout=1 if one == "hang" else 30)
                for one in ["a", "hang", *"b" * 20]
            ]
            assert [one.result().status_code for one in asked] == [200, 504, *[200] * 20]
    assert server.outputs("mischief", "after") == {"echo": "after"}


def test_code_runs_only_by_consent(tmp_path):
    write(around(tmp_path / "ours", 1) / "handler.py", f"open({str(tmp_path / 'ran')!r}, 'w')\n{AROUND}")
    write(
        around(tmp_path / "theirs", 1) / "handler.py",
        "class EndpointHandler:\n    def before(self): ...\ndef predict(x): ...",
    )
    write(around(tmp_path / "star", 1) / "handler.py", "from utils import *")
    write(tmp_path / "star/utils.py", AROUND)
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
                write(home / "handler.py", text)
                eventually(lambda: cause in server.get("/models").text)  # noqa: B023
                write(home / "handler.py", AROUND)
                write(home / "utils.py", f"OFFSET = {offset}")
                eventually(lambda: server.outputs("one", ROW)["gain"][1] == 14 + 2 * offset)  # noqa: B023
        assert set(np.unique(answers)) <= {16, 18, 20, 22, 24}


def test_a_handler_sees_each_request_once_and_in_one_process(tmp_path):
    write(path := tmp_path / "counter/handler.py", COUNTER)
    flags = "--trust-models", "--cpus", 2, "--poll-interval", 0.05
    with serving(path.parent, *flags, env={"CALLERS": str(tmp_path / "callers")}) as server:
        with ThreadPoolExecutor(10) as threads:
            counts = [*threads.map(lambda _: server.outputs("counter", "a caller")["calls"], range(50))]
        assert sorted(counts) == [*range(1, 51)]
        write(path, COUNTER + "# edited")
        eventually(lambda: server.metric("modelpool_loads_total", outcome="loaded") == 2)
        assert (tmp_path / "callers").read_text().count("a caller") == 50
        assert server.outputs("counter", "a caller") == {"calls": 1}
        with server.sending("/predict", b'{"inputs": "impatient"}'):  # a caller who leaves wipes nothing
            eventually(lambda: server.metric("modelpool_queue_depth") == 0 and server.get("/healthz").is_success)
        assert server.outputs("counter", "a caller") == {"calls": 3}


def test_sigterm_during_a_load_is_a_clean_exit(tmp_path):
    write(tmp_path / "slow/handler.py", "import time\ntime.sleep(60)\ndef predict(x: float): ...")
    with serving(tmp_path, "--trust-models", wait=False) as server:
        eventually(lambda: server.get("/healthz").is_success)
        server.process.terminate()
        assert (server.process.wait(30), server.log) == (0, "")


def test_no_version_answers_without_the_handler_that_all_of_them_shared(tmp_path):
    for version in (1, 2):
        models.save(models.build(DOUBLE), tmp_path / f"m/{version}/model.onnx")
    write(tmp_path / "m/handler.py", "def after(y): return {'y': y + 100}")
    with serving(tmp_path, "--trust-models", "--poll-interval", 0.05) as server:
        (tmp_path / "m/handler.py").unlink()
        eventually(lambda: "lacks handler.py" in server.get("/models").text)
        assert_error(server.post("/models/m/rollback"), 409, "lacks handler.py")
        write(tmp_path / "m/model.toml", "version = 1")
        eventually(lambda: server.states("m").get("1") == "failed")
        assert server.outputs("m", [[1]]) == {"y": [[102]]}


def test_a_copied_version_waits_for_its_own_handler_and_the_files_that_it_names(tmp_path):
    code = """from pathlib import Path
def after(y):
    return {"y": y + sum(float(one.read_text()) for one in Path(__file__).parent.glob("k.txt"))}"""
    models.save(models.build(DOUBLE), tmp_path / "m/1/model.onnx")
    shared = "def after(y): return {'y': -y}"
    for name, text in {"handler.py": shared, "1/handler.py": code, "1/k.txt": "10", "2/.whole": ""}.items():
        write(tmp_path / "m" / name, text)
    with serving(tmp_path, "--trust-models", "--poll-interval", 0.05) as server:
        models.save(models.build(DOUBLE), tmp_path / "m/2/model.onnx")
        for name, text in {"handler.py": code, "k.txt": "20"}.items():
            eventually(lambda: f"lacks {name}" in server.get("/models").text)  # noqa: B023
            assert server.outputs("m", [[1]]) == {"y": [[12]]}
            write(tmp_path / "m/2" / name, text)
        eventually(lambda: server.outputs("m", [[1]]) == {"y": [[22]]})


@pytest.mark.slow
def test_writes_that_would_be_lost_or_would_never_settle_are_refused(tmp_path):
    database = "import sqlite3\ndef load(folder): sqlite3.connect(folder / 's.db')\ndef predict(x: int): ..."
    write(tmp_path / "database/handler.py", database)
    audit = f"def predict(x: int):\n    open({str(tmp_path / 'audit/calls')!r}, 'a').write('x')\n    return {{'y': x}}"
    write(tmp_path / "audit/handler.py", audit)
    write(tmp_path / "yearly/2024/k.txt", "7")
    yearly = "from pathlib import Path\ndef predict(x: int): return {'y': len([*Path(__file__).parent.glob('*/*')])}"
    write(tmp_path / "yearly/handler.py", yearly)
    with serving(tmp_path, "--trust-models", "--poll-interval", 0.05) as server:
        assert_error(server.predict("database", 1), 503, "PermissionError")
        eventually(lambda: "changed during each load" in server.get("/models").text)
        assert server.outputs("yearly", 1) == {"y": 1}
