"""What only one engine does, or gets wrong."""

import numpy as np
import openvino
import pytest
import torch

from modelpool.runtime import InvalidInputError, LoadError, Tracer, load
from support import exports, models, resnet
from support.server import assert_error, npy, serving


class PartlyDelegated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = exports.torch_network((4, 3))

    def forward(self, x):
        return torch.cumsum(self.layers(x), 1)


class Scaled(torch.nn.Module):
    def forward(self, x, factor):
        return {"scaled": x * factor, "rows": x.shape[0]}


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("torch"), torch.ones(2, 4)
    picture = torch.ones(1, 3, 2, 2).to(memory_format=torch.channels_last)
    methods = {
        "forward": exports.exported(PartlyDelegated(), x),
        "scale": exports.exported(Scaled(), x, 3),
        "count": exports.exported(Counter(), x),
        "channels_last": exports.exported(torch.nn.ReLU(), picture, free_rows=False),
    }
    exports.save_pte(folder / "methods.pte", methods)
    torch.export.save(exports.exported(Scaled(), x.bfloat16(), 3), folder / "scaled.pt2")
    torch.export.save(methods["count"], folder / "counter.pt2")
    image = torch.ones(1, 3, 224, 224)
    exports.save_pte(
        folder / "resnet_pte.pte", {"forward": exports.exported(resnet.pretrained(), image, free_rows=False)}
    )
    torch.export.save(exports.exported(resnet.pretrained(), image, free_rows=False), folder / "resnet_pt2.pt2")
    with serving(folder, "--trust-models", "--clones", 1, "--threads", 1) as server:
        yield server


@pytest.mark.parametrize("name", ["resnet_pte", "resnet_pt2"])
def test_resnet_agrees_with_pytorch(server, name):
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    reply = server.post(f"/predict?model={name}", content=npy(image), headers={"content-type": "application/x-npy"})
    expected = resnet.pretrained()(torch.from_numpy(image)).detach()
    np.testing.assert_allclose(reply.json()["outputs"]["output_0"], expected, atol=1e-4)


def test_each_method_of_a_pte(server):
    x, methods = [[1.0, 2, 3, 4]], server.meta("methods")["methods"]
    assert methods["forward"]["planned_bytes"] > 0
    assert methods["forward"]["inputs"][0]["max_shape"] == [64, 4]
    np.testing.assert_allclose(
        server.outputs("methods", x)["output_0"], PartlyDelegated()(torch.tensor(x)).detach(), 1e-5
    )
    scaled = server.outputs("methods", {"input_0": x, "input_1": 3}, method="scale")
    assert scaled == {"output_0": [[3, 6, 9, 12]], "output_1": 1}
    picture = np.arange(12).reshape(1, 3, 2, 2).tolist()
    assert server.outputs("methods", picture, method="channels_last") == {"output_0": picture}
    assert server.post("/predict", content=server.get("/models/methods/example?method=scale").content).is_success
    assert_error(server.predict("methods", {"input_0": x, "input_1": 4}, method="scale"), 400, "for the value 3")
    assert_error(server.predict("methods", x * 65), 400, "at most [64, 4]")
    assert_error(server.predict("methods", x, method="count"), 409, "keeps state")


def test_a_partly_delegated_trace_has_two_compute_units(server):
    trace = server.get(f"/traces/{server.predict('methods', [[1, 2, 3, 4]], trace=True).json()['trace_id']}").json()
    assert [operator["preferred_compute_unit"] for operator in trace["operators"]] == ["xnnpack", "cpu"]


def test_a_pt2_takes_its_signatures_names(server):
    assert server.outputs("scaled", {"x": [[1, 2, 3, 4]], "factor": 3}) == {"scaled": [[3, 6, 9, 12]], "rows": 1}
    assert server.meta("scaled")["outputs"][0]["dtype"] == "bfloat16"
    assert_error(server.predict("counter", [[1, 2, 3, 4]]), 409, "keeps state")


def test_a_pt2_runs_on_cuda_or_says_why_not(files):
    if not torch.cuda.is_available():
        with pytest.raises(LoadError, match="needs a GPU"):
            load(files[".pt2"], trust=True, device="cuda")
        return
    x, tracer = np.ones((2, 16), np.float32), Tracer()
    with load(files[".pt2"], trust=True, device="cuda") as program:
        answer = program.predictor().run([x], tracer=tracer)["output_0"]
    np.testing.assert_allclose(answer, exports.direct(files[".pt2"])(x), atol=1e-5)
    assert {operator.preferred_compute_unit for operator in tracer.traces[0].operators} == {"gpu"}


def test_openvino_is_exact_by_default(tmp_path):
    model = models.build("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=np.float32(1001 * np.eye(64)))
    with load(models.save(model, tmp_path / "m.onnx"), engine="openvino") as program:
        assert program.predictor()(np.full((8, 64), 2))[0, 0] == 2002
    with load(models.save(models.identity("int64"), tmp_path / "m.onnx"), engine="openvino") as program:
        assert program.predictor()([[2**31 - 1]]) == 2**31 - 1
        with pytest.raises(InvalidInputError, match="32 bits"):
            program.predictor()([[2**40]])
    with pytest.raises(LoadError, match="exactly"):
        load(models.save(models.identity("float64"), tmp_path / "m.onnx"), engine="openvino")


@pytest.mark.parametrize(("engine", "precision"), [("onnxruntime", "int8"), ("openvino", "bfloat16")])
def test_lower_precision_is_used_only_when_asked_for(files, engine, precision):
    x = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    exact = exports.direct(files[".onnx"])(x)
    with load(files[".onnx"], engine=engine) as program:
        np.testing.assert_allclose(program.predictor()(x), exact, atol=1e-5)
    if precision == "bfloat16" and "BF16" not in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        with pytest.raises(LoadError, match="no bfloat16"):
            load(files[".onnx"], engine=engine, precision=precision)
        return
    with load(files[".onnx"], engine=engine, precision=precision) as program:
        assert 1e-4 < np.abs(program.predictor()(x) - exact).max() < 0.1
