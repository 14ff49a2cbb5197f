"""Requests to a user's `handler.py`, through a running server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import models, tasks
from support.around_handler import AROUND, DOUBLE, ROW, around
from support.files import put
from support.samples import images
from support.server import assert_error, serving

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
ON_A_TASK = (
    'def after(label: list[str], prefix: str = "is ") -> dict:\n    return {"verdict": [prefix + one for one in label]}'
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("handlers")
    around(home / "one", 1)
    put(around(home / "ten", 10) / "handler.py", "\ufeff" + AROUND.replace("\n", "\r\n"))
    put(around(home / "apart", 1) / "model.toml", "isolate = true")
    put(home / "brief/handler.py", BRIEF)
    put(home / "brief/model.toml", "timeout = 1\nclones = 2")
    put(home / "mischief/handler.py", MISCHIEF)
    put(home / "mischief/model.toml", "clones = 2")
    put(home / "rules/handler.py", RULES)
    put(home / "rules/helpers.py", "state = {}\ndef load(folder): state['factor'] = 2")
    put(home / "lookup/handler.py", LOOKUP)
    put(home / "objects/1/handler.py", OBJECTS)
    put(tasks.image_classifier(home / "see") / "handler.py", ON_A_TASK)
    models.save(models.build(DOUBLE), home / "lone.onnx")
    put(home / "lone.handler.py", "import numpy as np\ndef before(x: np.ndarray):\n    x += 1\n    return {'x': x}")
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
