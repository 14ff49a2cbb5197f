"""`pipeline.toml`, through a running server."""

import time

import numpy as np
import pytest

from support import models, tasks
from support.files import put
from support.server import assert_error, eventually, serving
from support.traffic import traffic

CHAIN = '[[step]]\nmodel = "times"\noutputs = { y = "middle" }\n[[step]]\nmodel = "plus"\ninputs = { x = "middle" }\n'
BOTH = 'outputs = ["y", "again"]\n' + CHAIN + '[[step]]\nmodel = "chain"\noutputs = { y = "again" }\n'
TOPIC = """
outputs = ["y", "vector"]
[[step]]
model = "first"
inputs = { x = "vector" }
[[step]]
model = "embed"
inputs = { text = "review" }
outputs = { embedding = "vector" }
"""
MEETING = """
import pathlib, time
def predict(place: str) -> dict:
    here = pathlib.Path(__file__).parent
    if place.startswith("/"):
        pathlib.Path(place, here.name).touch()
        while len(list(pathlib.Path(place).iterdir())) < 2:
            time.sleep(0.01)
    return {here.name: True}
"""
BROKEN = {
    "typo": (CHAIN.replace('"plus"', '"pluss"'), 'did you mean "plus"'),
    "value": (
        CHAIN.replace('x = "middle"', 'x = "midle"'),
        'step "plus": no step gives "midle"; did you mean "middle"',
    ),
    "name": (CHAIN.replace("{ x =", "{ xx ="), 'step "plus": unknown input "xx"; did you mean "x"'),
    "ring": (CHAIN + 'outputs = { y = "x" }', "wait for each other"),
    "itself": ('[[step]]\nmodel = "itself"', "use each other"),
    "shape": (
        TOPIC.replace('"first"', '"plus"'),
        'step "plus": its input "x" takes float32 [-1, 1], but "vector" is float32 [-1, 8]',
    ),
    "width": (CHAIN.replace('"times"', '"widen"'), 'trial run failed: step "plus": input "x": expected shape [-1, 1]'),
    "twice": ('[[step]]\nmodel = "times"\n[[step]]\nmodel = "plus"', 'gives "y" too'),
    "key": (CHAIN + "metod = 1", 'step 2: unknown key "metod"'),
}


def arithmetic(path, operator, by, width=1):
    graph = f"(float[N, {width}] x) => (float[N, {width}] y) {{ y = {operator}(x, by) }}"
    put(path, models.build(graph, by=np.float32([by])).SerializeToString())


def pipeline(folder, text):
    folder.mkdir()
    (folder / "pipeline.toml").write_text(text, "utf-8-sig", newline="\r\n")


def members(home):
    arithmetic(home / "times/1/model.onnx", "Mul", 2)
    arithmetic(home / "plus/1/model.onnx", "Add", 1)
    pipeline(home / "chain", CHAIN)
    return home


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = members(tmp_path_factory.mktemp("pipelines"))
    arithmetic(home / "first.onnx", "Add", 1, width=8)
    tasks.embedder(home / "embed")
    widen = """(float[N, 1] x) => (float[N, M] y) {
        one = Shape<start = 1>(x)  same = Abs(one)  three = Add(same, two)  times = Concat<axis = 0>(one, three)
        y = Tile(x, times)
    }"""
    models.save(models.build(widen, two=np.int64([2])), home / "widen.onnx")
    for name in ("left", "right"):
        (home / name).mkdir()
        (home / name / "handler.py").write_text(MEETING)
    texts = {"both": BOTH, "topic": TOPIC, "meet": '[[step]]\nmodel = "left"\n[[step]]\nmodel = "right"'}
    for name, text in (texts | {name: text for name, (text, _) in BROKEN.items()}).items():
        pipeline(home / name, text)
    with serving(home, "--trust-models", "--cpus", "2") as server:
        yield server


def test_values_pass_by_name_and_the_reply_lists_the_members(server):
    reply = server.predict("both", [[1], [5]])
    assert reply.json()["outputs"] == {"y": [[3], [11]], "again": [[3], [11]]}
    assert (reply.json()["members"], reply.headers["x-members"]) == (
        {"times": "1", "plus": "1", "chain": "1"},
        "times=1&plus=1&chain=1",
    )
    np.testing.assert_allclose(
        server.outputs("topic", {"review": ["A cat."]})["y"], [tasks.embedding("A cat.") + 1], atol=1e-5
    )
    assert_error(server.predict("topic", "cat " * 99, truncate=False), 400, 'step "embed"', "truncate is false")
    assert server.post("/predict", content=server.get("/models/topic/example").content).is_success


def test_independent_steps_run_at_once(server, tmp_path):
    assert server.outputs("meet", str(tmp_path), timeout=20) == {"left": True, "right": True}


def test_the_metadata_the_plan_and_a_trace_show_the_steps(server):
    steps = server.meta("topic")["steps"]
    assert [(one["name"], one["method"], one["after"]) for one in steps] == [
        ("embed", "embed", []),
        ("first", "forward", ["embed"]),
    ]
    assert [one["metadata"] for one in server.get("/models/topic/plan").json()["operators"]] == steps
    trace = server.get(f"/traces/{server.predict('topic', 'A cat.', trace=True).json()['trace_id']}").json()
    stages, last = {one["name"]: one for one in trace["stages"]}, trace["operators"][-1]
    assert stages["embed: tokenise"]["end_us"] <= stages["embed: run"]["start_us"] <= trace["operators"][0]["start_us"]
    assert (
        stages["embed: pool"]["end_us"] <= stages["first"]["start_us"] <= last["start_us"] <= stages["first"]["end_us"]
    )


@pytest.mark.parametrize("name", BROKEN)
def test_wiring_is_checked_at_load(server, name):
    assert_error(server.predict(name, [[1]]), 503, BROKEN[name][1])


def test_a_request_sees_one_version_of_each_member_and_a_misfit_is_reported(tmp_path):
    pipeline(members(tmp_path) / "both", BOTH)
    pipeline(tmp_path / "early", '[[step]]\nmodel = "late"')
    with serving(tmp_path, "--poll-interval", "0.02") as server:
        with traffic(lambda: server.predict("both", [[1]]).json()) as replies:
            for version in range(2, 8):
                arithmetic(tmp_path / f"times/{version}/model.onnx", "Mul", version + 1)
                eventually(lambda: server.outputs("both", [[1]])["y"] == [[version + 2]])  # noqa: B023
        for reply in replies:
            assert reply["outputs"]["y"] == reply["outputs"]["again"] == [[int(reply["members"]["times"]) + 2]]
        arithmetic(tmp_path / "plus/2/model.onnx", "Add", 1, width=3)
        eventually(lambda: server.states("chain") == server.states("both") == {"1": "failed"})
        assert_error(server.predict("chain", [[1]]), 503, "no longer fits", 'step "plus"')
        arithmetic(tmp_path / "plus/3/model.onnx", "Add", 2)
        arithmetic(tmp_path / "late.onnx", "Add", 2)
        eventually(lambda: server.states("chain") == server.states("early") == {"1": "ready"})
        assert server.outputs("chain", [[1]]) == {"y": [[10]]}


def test_a_value_that_a_member_stops_giving_is_not_replaced_by_a_default(tmp_path):
    handlers = {
        "rates": "def predict(x: float): return {'rate': 10.0}",
        "pay": "def predict(rate: float = 1): return {'y': rate}",
    }
    for name, text in handlers.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "handler.py").write_text(text)
    pipeline(tmp_path / "both", '[[step]]\nmodel = "rates"\n[[step]]\nmodel = "pay"')
    with serving(tmp_path, "--trust-models", "--poll-interval", "0.05") as server:
        assert server.outputs("both", {"x": 1}) == {"y": 10}
        (tmp_path / "rates/handler.py").write_text(handlers["rates"].replace("'rate'", "'fx'"))
        eventually(lambda: server.states("both") == {"1": "failed"})
        assert_error(server.predict("both", {"x": 1}), 503, '"rate", which no step gives')


def test_a_caller_who_leaves_or_is_late_frees_the_members(tmp_path):
    models.save(models.slow(), tmp_path / "slow.onnx")
    pipeline(tmp_path / "outer", '[[step]]\nmodel = "slow"')
    with serving(tmp_path, "--clones", "1") as server:
        assert_error(server.predict("outer", [10**12], timeout=0.2), 504)
        with server.hanging("outer"):
            time.sleep(0.2)
        assert server.predict("outer", [1], timeout=20).is_success
        assert server.post("/models/slow/unload").is_success


def test_pipelines_take_turns_within_the_memory_budget(tmp_path):
    for name in "abcd":
        arithmetic(tmp_path / f"{name}.onnx", "Add", 1)
    for name in ("ab", "cd", "da", "abc"):
        steps = (
            f'[[step]]\nmodel = "{one}"\ninputs.x = "v{at}"\noutputs.y = "v{at + 1}"\n' for at, one in enumerate(name)
        )
        pipeline(tmp_path / name, "".join(steps))
    with serving(tmp_path, "--memory-budget", 2 * (tmp_path / "a.onnx").stat().st_size) as server:
        assert_error(server.predict("abc", [[1]]), 503, "over the budget", "--memory-budget")
        names = iter(["ab", "cd", "da"] * 10_000)
        with traffic(lambda: server.outputs(next(names), [[1]])) as answers:
            eventually(lambda: len(answers) > 30)
        assert all(answer == {"v2": [[3]]} for answer in answers)
