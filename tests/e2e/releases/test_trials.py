"""A candidate on live traffic, as a shadow or a canary."""

import json

import numpy as np
import pytest

from modelpool.runtime import ConflictError
from support import models, tasks
from support.server import eventually, run_cli

LINEAR = """(float[N, 3] x) => (float[N, 3] scores, int64[N] label) {
    scores = Mul(x, w)  label = ArgMax<axis = 1, keepdims = 0>(scores)
}"""


def linear(path, weights):
    return models.save(models.build(LINEAR, w=np.float32(weights)), path)


@pytest.mark.slow
def test_the_shadows_figures_are_those_computed_offline(server, client, tmp_path):
    weights, rows = np.float32([[1, 1, 1], [1, 1.5, 1]]), np.random.default_rng(0).random((30, 3), np.float32)
    rows[:10, 1] = 0
    assert [client.push("shade", linear(tmp_path / "m.onnx", one)).candidate for one in weights] == [False, True]
    client.shadow("shade", 2)
    old, new = rows * weights[0], rows * weights[1]
    for number, row in enumerate(rows):
        while client.release("shade").trial.compared == number:  # a busy moment skips it
            skipped = client.release("shade").trial.skipped
            reply = server.post(
                "/models/shade/predict", json={"inputs": [row.tolist()]}, headers={"x-request-id": f"r{number}"}
            )
            assert reply.json()["version"] == "1"
            eventually(lambda: (trial := client.release("shade").trial).compared + trial.skipped > number + skipped)  # noqa: B023
    trial, gaps, changed = client.release("shade").trial, np.abs(old - new), (old.argmax(1) != new.argmax(1)).sum()
    scores, cosines = (
        trial.outputs["scores"],
        (old * new).sum(1) / np.linalg.norm(old, axis=1) / np.linalg.norm(new, axis=1),
    )
    assert (trial.compared, trial.differed, trial.outputs["label"].labels_changed, scores.labels_changed) == (
        30,
        20,
        changed,
        changed,
    )
    assert (scores.largest_difference, scores.mean_difference, scores.least_cosine) == pytest.approx(
        (gaps.max(), gaps.mean(), cosines.min())
    )
    assert (trial.worst, trial.latency_ms.keys()) == (
        [f"r{at}" for at in np.argsort(-gaps.max(1))[:10]],
        {"default", "candidate"},
    )
    gates = [("--max-differed", 0.7), ("--max-differed", 0.6), ("--min-compared", 31)]
    assert [run_cli("status", "shade", *gate, "--url", server.url).returncode for gate in gates] == [0, 1, 1]


def test_a_canary_answers_its_share_and_a_key_keeps_its_side(server, client, tmp_path):
    for factor in (1, 2):
        client.push("bird", models.save(models.scale(factor), tmp_path / "m.onnx"))
    client.canary("bird", 2, share=0.25)

    def sides(**options):
        headers = [{"x-routing-key": f"user {number}"} for number in range(200)]
        return [
            server.post("/models/bird/predict", json={"inputs": [[1, 1]], **options}, headers=one).json()["version"]
            for one in headers
        ]

    first = sides()
    assert (first == sides(), 35 < first.count("2") < 65, set(sides(version=1))) == (True, True, {"1"})
    assert server.metric("modelpool_requests_total", model="bird", version="2") == 2 * first.count("2")
    assert (server.metric("modelpool_requests_total", model="bird"), "(version 2)" in server.log) == (600, True)
    client.discard("bird", 2)
    assert (set(sides()), client.release("bird").trial, client.candidates("bird")) == ({"1"}, None, [])


def test_the_default_answers_for_a_canary_that_fails(server, client, home):
    for place, body in (("1", "return {'y': x}"), ("candidates/2", "return {'y': -x if x < 5 else [][0]}")):
        (home / "code" / place).mkdir(parents=True)
        (home / "code" / place / "handler.py").write_text(f"def predict(x: int):\n    {body}")
    eventually(lambda: server.states("code").get("1") == "ready")
    client.canary("code", 2, share=1)
    assert [server.outputs("code", x)["y"] for x in (1, 7)] == [-1, 7]
    assert ((trial := client.release("code").trial).answered, trial.failed) == (1, 1)
    (home / "code/candidates/3").mkdir()
    (home / "code/candidates/3/handler.py").write_text("def predict(")
    assert "SyntaxError" in client.canary("code", 3, share=1).trial.error
    assert (server.outputs("code", 1)["y"], client.release("code").trial.failed) == (1, 1)


def test_a_canary_gets_columns_in_its_own_order_and_must_give_the_same_outputs(server, client, tmp_path):
    for number, (names, weights, output) in enumerate(
        [("ab", [100, 1], "y"), ("ba", [1, 100], "y"), ("ab", [1, 1], "z")]
    ):
        graph = f"(float[N, 2] x) => (float[N] {output}) {{ {output} = MatMul(x, w) }}"
        models.save(models.build(graph, w=np.float32(weights)), tmp_path / f"{number}/model.onnx")
        signature = {"inputs": json.dumps([{"name": name, "type": "float"} for name in names])}
        (tmp_path / f"{number}/MLmodel").write_text(
            json.dumps({"flavors": {"onnx": {"data": "model.onnx"}}, "signature": signature})
        )
        client.push("order", tmp_path / str(number))
    for version, answerer, change in ((2, "2", "in another order"), (3, "1", 'the output "y" is gone')):
        with pytest.raises(ConflictError, match=change):
            client.canary("order", version, share=1)
        client.canary("order", version, share=1, force=True)
        reply = server.post("/models/order/predict", json={"instances": [{"a": 1, "b": 2}]}).json()
        assert (reply["version"], reply["outputs"]) == (answerer, {"y": [102]})


def test_a_canarys_labels_are_its_own(client, server, home):
    tasks.classifier(home / "mood/1")
    tasks.classifier(home / "mood/candidates/2", tasks.LABELS[::-1])
    eventually(lambda: server.post("/models/mood/load").is_success)
    client.canary("mood", 2, share=1, force=True)
    eventually(lambda: server.predict("mood", {"text": "a cat"}).json()["version"] == "2")
    best = tasks.run_text(tasks.text_graph(3), "a cat").argsort()[::-1]
    (ranked,) = server.post("/models/mood", json={"inputs": "a cat"}).json()
    assert [one["label"] for one in ranked] == [tasks.LABELS[::-1][at] for at in best]


def test_a_promotion_ends_the_canary_of_an_older_version(client, server, tmp_path):
    for factor in (1, 2, 3):
        client.push("stale", models.save(models.scale(factor), tmp_path / "m.onnx"))
    client.canary("stale", 2, share=1)
    client.promote("stale", 3)
    assert (client.release("stale").trial, server.outputs("stale", [[1, 1]])) == (None, {"y": [[3, 3]]})
