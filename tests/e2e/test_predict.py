import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import models
from support.server import assert_error, npy, npz, serving

FLOWERS = np.float32([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]])


def test_a_default_classifier_export(server):
    expected = models.direct(models.iris(), {"X": FLOWERS})
    answer = server.outputs("iris", FLOWERS.tolist())
    assert answer == {"output_label": ["setosa", "virginica"], "output_probability": expected["output_probability"]}
    reply = server.post(
        "/models/iris/predict", json={"inputs": FLOWERS.tolist()}, headers={"accept": "application/x-npz"}
    )
    rows = [list(record.values()) for record in expected["output_probability"]]
    assert np.load(io.BytesIO(reply.content))["output_probability"].tolist() == rows


def test_every_form_of_body_gives_one_answer(server):
    a, b = [[1, 2], [3, 4]], [[5, 6], [7, 9]]
    text = json.dumps({"inputs": {"a": a, "b": b}, "outputs": ["sum"]}, indent=1)
    replies = [
        server.post("/models/two_inputs/predict", content=body)
        for body in (text, text.replace("\n", "\r\n"), text.encode("utf-8-sig"), text.encode("utf-16"))
    ]
    records = [{"a": a[0], "b": b[0]}, {"b": b[1], "a": a[1]}]
    replies.append(
        server.post("/predict?outputs=sum", json={"model": "two_inputs", "version": 1, "instances": records})
    )
    headers = {"content-type": "Application/X-NPZ"}
    replies.append(server.post("/predict?model=two_inputs&outputs=sum", content=npz(a=a, b=b), headers=headers))
    for reply in replies:
        assert reply.json() == {"model": "two_inputs", "version": "1", "outputs": {"sum": [[6, 8], [10, 13]]}}


def test_data_frame_records(server):
    reply = server.post("/models/frame/predict", json={"instances": [{"age": 3, "town": "Å"}, {"age": 4, "town": "["}]})
    assert reply.json()["outputs"] == {"a": [[-3], [-4]], "t": [["Å"], ["["]]}
    assert_error(
        server.post("/models/frame/predict", json={"instances": [{"age": 3, "town": ""}, {"age": 4}]}),
        400,
        "instance 1",
    )


def test_a_large_body_and_reply(server):
    sent = np.random.default_rng(0).integers(-999, 999, (300, 1000)).tolist()
    assert server.outputs("int64", sent)["y"] == sent


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/predict", '{"inputs": [1]}', 400, "several models"),
        ("/predict", '{"model": "Iris", "inputs": [1]}', 404, 'did you mean "iris"'),
        ("/predict", '{"model": ["iris"]}', 400, '"model" must be a string'),
        ("/models/iris/predict", '{"model": "forest"}', 400, 'both "iris" and "forest"'),
        ("/models/iris/predict?version=1", '{"version": "2"}', 400, "both"),
        ("/models/iris/predict?version=2", "{}", 404, 'unknown version "2"'),
        ("/models/iris/predict?verison=2", "{}", 400, 'did you mean "version"'),
        ("/models/iris/predict", '{"method": "encode"}', 404, "unknown method"),
        ("/models/iris/predict", '{"input": []}', 400, 'did you mean "inputs"'),
        ("/models/iris/predict", '{"inputs": [], "instances": []}', 400, "either"),
        ("/models/iris/predict", '{"inputs": [[1, 2, 3, 4]], "outputs": ["nope"]}', 400, 'unknown output "nope"'),
        ("/models/iris/predict", '{"timeout": "soon"}', 400, "seconds"),
        ("/models/iris/predict", '{"inputs": [[1, 2', 400, "not valid JSON"),
        ("/models/iris/predict", "", 400, "empty"),
        ("/models/iris/predict", "[1]", 400, "must be a JSON object"),
        ("/models/iris/predict", b'{"\xe9": 1}', 400, "UTF-8"),
        ("/models/iris/predict", npy(FLOWERS), 400, "application/x-npy"),
        ("/models/slow/predict", '{"inputs": [1000000000000], "timeout": 0.05}', 504, "timeout of 0.05 seconds"),
        ("/predcit", "{}", 404, 'did you mean "/predict"'),
        ("/healthz", "{}", 405, "takes GET"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_wrong_requests(server, path, body, status, cause):
    assert_error(server.post(path, content=body), status, cause)


def test_every_example_is_accepted(server):
    for row in server.get("/models").json()["models"]:
        example = server.get(f"/models/{row['name']}/example")
        assert server.post("/predict", content=example.content).json()["model"] == row["name"]


def test_metadata(server):
    meta = server.meta("two_inputs")
    assert (meta["versions"], meta["state"], meta["engine"]) == (["1"], "ready", "onnxruntime")
    assert meta["inputs"][1].items() >= {"name": "b", "dtype": "float32", "shape": [-1, 2], "axes": ["N", None]}.items()
    assert meta["methods"]["forward"]["outputs"] == meta["outputs"]
    assert meta["load"]["phases_ms"]["warm_up"] > 0


def test_the_api_reference_is_served_locally(server):
    page = server.get("/docs").text
    assert "://" not in page
    assert server.get("/docs/swagger-ui-bundle.js").is_success
    assert (
        "application/x-npy" in server.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
    )


def test_bad_requests_harm_no_concurrent_one(server):
    rows = np.random.default_rng(0).integers(0, 17, (400, 1, 64)).astype(np.float32)
    expected = models.direct(models.forest(), {"X": rows[:, 0]})["probabilities"]

    def ask(index):
        if index % 8 == 0:
            assert_error(server.predict("forest", [[1, 2]]), 400, "expected shape")
        answer = server.outputs("forest", rows[index].tolist())["probabilities"][0]
        np.testing.assert_allclose(answer, expected[index], rtol=1e-4, atol=1e-5)
        assert server.outputs("mixer", [[index, 1, 2]])["y"] == [[1, 1, 1]]

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(ask, range(len(rows))))
    assert server.meta("mixer")["pool"].items() >= {"batching": False, "largest_batch": 1}.items()


def test_requests_that_arrive_together_run_as_one_batch(tmp_path):
    rows = np.random.default_rng(0).integers(0, 17, (16, 1, 64)).astype(np.float32)
    expected = models.direct(models.forest(), {"X": rows[:, 0]})["probabilities"]
    path = models.save(models.forest(), tmp_path / "forest.onnx")
    with serving(path, "--batching", "on") as server:
        answers = [outputs["probabilities"][0] for outputs in server.at_once("forest", rows)]
        np.testing.assert_allclose(answers, expected, rtol=1e-4, atol=1e-5)
        assert server.meta("forest")["pool"]["largest_batch"] > 1


def test_one_output_as_npy(server):
    body, headers = {"inputs": {"a": [[3, 4]], "b": [[1, 1]]}}, {"accept": "application/x-npy"}
    reply = server.post("/models/two_inputs/predict?outputs=diff", json=body, headers=headers)
    assert np.load(io.BytesIO(reply.content)).tolist() == [[2, 3]]
    assert_error(server.post("/models/two_inputs/predict", json=body, headers=headers), 400, "one array")


def test_an_example_that_has_not_run_says_so(server, tmp_path):
    assert "x-example-unchecked" not in server.get("/models/forest/example").headers
    picky = models.build("(float[N, M] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=np.ones((7, 1), np.float32))
    with serving(models.save(picky, tmp_path / "m.onnx")) as own:
        assert "add an example file" in own.get("/models/m/example").headers["x-example-unchecked"]
