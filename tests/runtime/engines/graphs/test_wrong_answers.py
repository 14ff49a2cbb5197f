"""Ways in which an engine, left to itself, gives a wrong answer with no error."""

import numpy as np
import openvino
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge

from modelpool.runtime import ConflictError, LoadError, load
from support import exports, models
from support.server import assert_error, npz, serving


class Remembering(torch.nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("b", torch.zeros(2, 4))

    def forward(self, x):
        before = self.b.sum(0)
        self.write(self.b, x)
        return x + before


def through_a_view(buffer, x):
    buffer[0] = x[0]


def by_index(buffer, x):
    buffer.index_put_((torch.tensor([0]),), x[:1])


class Peak(Remembering):
    def forward(self, x):
        with torch.no_grad():
            x = x / self.b.copy_(torch.maximum(self.b, x.max())).max()
        return torch.nn.functional.dropout(x, training=False)


def imputed(x):
    with torch.no_grad():
        return torch.where(x == -999, x.mean(0), x)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def save_pt2(module, path):
    torch.export.save(exports.exported(module, torch.ones(2, 4)), path)
    return path


@pytest.mark.parametrize("module", [Remembering(through_a_view), Peak(None)], ids=["view", "no_grad"])
def test_a_pt2_that_writes_a_buffer_keeps_state(tmp_path, module):
    with load(save_pt2(module, tmp_path / "m.pt2"), trust=True) as program:
        first = program.predictor()(np.ones((2, 4)))
        program.predictor()(np.full((2, 4), 9))
        assert program.method().keeps_state
        np.testing.assert_array_equal(program.predictor()(np.ones((2, 4))), first)


def test_a_pt2_in_training_mode_is_refused(tmp_path):
    torch.export.save(torch.export.export(torch.nn.BatchNorm1d(4), (torch.ones(2, 4),)), tmp_path / "m.pt2")
    with pytest.raises(LoadError, match="eval mode"):
        load(tmp_path / "m.pt2", trust=True)


def test_state_that_the_graph_hides_is_found_by_behaviour(tmp_path):
    """In training mode, batch_norm updates its running statistics, and its signature doesn't say so."""
    hidden = Remembering(lambda buffer, x: torch.nn.functional.batch_norm(x, buffer[0], buffer[1], training=True))
    torch.export.save(exports.exported(hidden, torch.ones(2, 4), free_rows=False), tmp_path / "m.pt2")
    with load(tmp_path / "m.pt2", trust=True) as program:
        for _ in range(2):
            with pytest.raises(ConflictError, match="keeps state"):
                program.predictor()(np.ones((2, 4)))


def test_drawing_at_random_is_not_state(tmp_path):
    with load(save_pt2(Function(lambda x: x + torch.poisson(x * 100)), tmp_path / "m.pt2"), trust=True) as program:
        assert (program.predictor()(np.ones((1, 4))) >= 1).all()


def test_a_pte_keeps_state_only_if_its_in_place_writes_last(tmp_path):
    scratch = Function(lambda x: (x * 2).index_put((torch.tensor([0]),), x[:1]))
    methods = {"forward": scratch, "remember": Remembering(by_index)}
    programs = {name: exports.exported(module, torch.ones(2, 4), free_rows=False) for name, module in methods.items()}
    content = to_edge(programs).to_executorch(ExecutorchBackendConfig(run_reinplace_pass=True)).buffer
    with load(content, engine="executorch") as program:
        assert program.predictor()(np.ones((2, 4))).tolist() == [[1] * 4, [2] * 4]
        assert [method.name for method in program.methods.values() if method.keeps_state] == ["remember"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, kernels = (
        tmp_path_factory.mktemp("wrong"),
        np.random.default_rng(0).standard_normal((3, 3, 21, 21), np.float32),
    )
    hidden = "e = Equal(x, k) f = CastLike(e, x) m = ReduceMax(f) y = Add(x, m)"
    table = np.arange(40, dtype=np.float32).reshape(10, 4)
    for name, model in {
        "image": models.build(
            "(float[N, 3, H, W] x) => (float[N, 3, 1, 1] y) { c = Conv(x, w) d = Conv(c, w) y = GlobalAveragePool(d) }",
            w=kernels / 100,
        ),
        "ports": models.build(
            "(float a, float b) => (float y, float z, float c)"
            "{ h = Add(a, b) y = Identity(h) z = Identity(h) c = Dropout(b) }"
        ),
        "lookup": models.lookup(),
        "elements": models.build("(int64[N, 4] i) => (float[N, 4] y) { y = GatherElements(t, i) }", t=table),
        "points": models.build("(int64[N, 2] i) => (float[N] y) { y = GatherND(t, i) }", t=table),
        "top": models.build("(float[N, M] x) => (float[N, 3] y) { y, i = TopK(x, k) }", k=np.int64([3])),
        "square": models.build("(int64[N] x) => (int64[N] y) { y = Mul(x, x) }"),
        "half": models.build("(int32[N] x) => (int32[N] y) { y = Div(x, k) }", k=np.int32(2)),
        "pair": models.two_inputs(),
        "total": models.build("(float[N, M] x) => (float[N, 1] y) { y = ReduceSum(x, a) }", a=np.int64([1])),
        "hidden": models.build(f"(float[N, 4] x) => (float[N, 4] y) {{ {hidden} }}", k=np.float32(777)),
    }.items():
        models.save(model, folder / f"{name}.onnx")
        (folder / f"{name}.toml").write_text('engine = "openvino"')
    openvino.save_model(openvino.Core().read_model(folder / "hidden.onnx"), folder / "hidden_xml.xml")
    save_pt2(Function(lambda x: x + (x == 777).float().cumsum(0)), folder / "hidden_pt2.pt2")
    save_pt2(Function(lambda x: x.softmax(-1).t().sum(0, keepdim=True).t() * x), folder / "plain_pt2.pt2")
    save_pt2(Function(imputed), folder / "imputed.pt2")
    save_pt2(
        torch.nn.Sequential(
            torch.nn.Unflatten(1, (2, 2)), torch.nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
        ).eval(),
        folder / "attention.pt2",
    )
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--trust-models", "--clones", 1, "--batching", "on") as server:
        yield server


def test_other_engines_graphs_are_read_too(server):
    for name, node in {
        "hidden": "ReduceMax",
        "hidden_xml": "ReduceMax",
        "hidden_pt2": "cumsum",
        "imputed": "mean",
    }.items():
        assert f"the {node} node" in server.meta(name)["pool"]["batching_reason"]
    assert all(server.meta(name)["pool"]["batching"] for name in ("plain_pt2", "attention", "lookup", "image"))


def test_openvino_refuses_an_image_that_is_smaller_than_its_kernels(server, folder):
    for seed, size in enumerate((48, 20, 48, 30, 30, 41, 40, 1, 48)):
        image = np.random.default_rng(seed).random((1, 3, size, size), np.float32)
        reply = server.predict("image", image.tolist())
        if size < 41:
            assert_error(reply, 400, "larger than the data")
        else:
            expected = models.direct(folder / "image.onnx", {"x": image})["y"]
            np.testing.assert_allclose(reply.json()["outputs"]["y"], expected, rtol=1e-4, atol=1e-5)


def test_openvino_is_right_after_a_run_that_failed_or_was_empty(server):
    good, bad = {"a": [[1, 2]] * 2, "b": [[3, 4]] * 2}, {"a": [[1, 2]] * 2, "b": [[3, 4]] * 3}
    for _ in range(2):
        assert server.outputs("pair", good)["sum"] == [[4, 6]] * 2
        assert [server.predict("pair", bad).status_code for _ in range(2)] == [400, 400]
    assert [server.outputs("total", rows)["y"] for rows in ([[1, 2]], [[]])] == [[[3]], [[0]]]


@pytest.mark.parametrize(
    ("name", "good", "expected", "bad"),
    [
        ("top", [[7, 8, 9, 6]], [[9, 8, 7]], [[1, 2]]),
        ("square", [46340], [46340**2], [46341]),
        ("half", [7], [3], [123456789]),
    ],
)
def test_openvino_refuses_what_it_would_get_wrong(server, name, good, expected, bad):
    for _ in range(2):
        assert server.outputs(name, good) == {"y": expected}
        assert_error(server.predict(name, bad), 400)


def test_openvino_keeps_an_onnx_files_names_and_takes_scalars(server):
    body, headers = npz(a=np.float32(1), b=np.float32(2)), {"content-type": "application/x-npz"}
    assert server.post("/models/ports/predict", content=body, headers=headers).json()["outputs"] == {
        "y": 3,
        "z": 3,
        "c": 2,
    }


@pytest.mark.parametrize(
    ("name", "good", "expected", "bad"),
    [
        ("lookup", [-10], [[0, 1, 2, 3]], ([10], [-11])),
        ("elements", [[9, -1, 0, 1]], [[36, 37, 2, 7]], ([[0, 0, 10, 0]],)),
        ("points", [[9, 3]], [39], ([[0, 4]], [[10, 0]])),
    ],
)
def test_openvino_refuses_an_index_that_is_out_of_range(server, name, good, expected, bad):
    for indices in bad:
        assert_error(server.predict(name, indices), 400, "the model rejected the input")
    assert server.outputs(name, good) == {"y": expected}
