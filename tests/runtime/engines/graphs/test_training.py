"""Training against PyTorch's, and on onert."""

import numpy as np
import pytest
import torch
from torch import nn

from modelpool.runtime.engines.onert.model_file import parse
from modelpool.runtime.releases.training_records import TrainingOptions
from modelpool.runtime.tools.training.data import Dataset
from modelpool.runtime.tools.training.learner import format_of
from support import circle, models
from support.server import assert_error, eventually, npz, run_cli, serving
from support.training import held_out

X = np.random.default_rng(0).standard_normal((320, 8), np.float32)
LABELS = X[:, :3].argmax(1)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(9, 6))
        self.first = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Dropout())
        self.second = nn.Sequential(nn.Linear(6, 6, bias=False), nn.SiLU())
        self.last = nn.Sequential(nn.LayerNorm(6), nn.ReLU6(), nn.Linear(6, 3))

    def forward(self, x):
        hidden = self.first(self.trunk(x.view(-1, 2, 4)))
        hidden = hidden.view(hidden.size(0), -1)
        return self.last(hidden + self.second(hidden))


@pytest.mark.parametrize("exporter", [{"dynamo": False, "opset_version": 17}, {"dynamo": True}], ids=str)
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("has_labels", [True, False])
def test_ten_steps_match_pytorch(tmp_path, exporter, optimizer, has_labels):
    torch.manual_seed(0)
    network, path = Network().eval(), tmp_path / "model.onnx"
    if exporter["dynamo"]:  # which folds the normalisation into the layer before it, and so changes that layer's steps
        network.first[1] = nn.Identity()
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(network, (torch.from_numpy(X[:2]),), path, **names, **exporter)
    answers = LABELS if has_labels else X[:, :3]
    options = TrainingOptions(layers=3, optimizer=optimizer, learning_rate=0.02)
    learner = format_of(path).open_learner(path, options, 2)
    learner.accept(Dataset({"x": X}, answers, has_labels))
    assert [*learner.prepare()][-1] == len(X)

    trained = [
        weight for layer in (network.first[0], network.second[0], network.last[2]) for weight in layer.parameters()
    ]
    reference = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[optimizer](trained, lr=0.02)
    criterion = nn.CrossEntropyLoss() if has_labels else nn.MSELoss()
    for rows in np.split(np.arange(len(X)), 10):
        reference.zero_grad()
        loss = criterion(network(torch.from_numpy(X[rows])), torch.from_numpy(answers[rows]))
        loss.backward()
        reference.step()
        assert learner.learn(rows) == pytest.approx(loss.item(), rel=1e-4)
    learner.keep()
    (out := tmp_path / "trained.onnx").write_bytes(learner.export())
    np.testing.assert_allclose(models.direct(out, {"x": X})["y"], network(torch.from_numpy(X)).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("suffix", "rows", "softmax", "answers"),
    [
        (".circle", -1, True, {"labels": LABELS}),
        (".circle", 1, False, {"labels": LABELS}),
        (".tflite", 1, False, {"targets": X[:, :3]}),
    ],
)
def test_a_circle_model_trains_and_then_serves(tmp_path, suffix, rows, softmax, answers):
    circle.dense(tmp_path / f"net/1/model{suffix}", [8, 16, 3], rows, softmax)
    with serving(tmp_path) as server:
        job_id = server.post("/models/net/train?layers=2&learning_rate=0.01", content=npz(x=X, **answers)).json()["id"]
        job = eventually(lambda: (job := server.get(f"/jobs/{job_id}").json())["state"] != "running" and job)
        assert job["state"] == "succeeded", job
        kept, after = held_out(len(X)), job["report"]["after"]
        assert after["loss"] < job["report"]["before"]["loss"] / 3
        served = np.concatenate([server.outputs("net", [row], version="2")["y"] for row in X[kept].tolist()])
    if "labels" in answers:
        assert (served.argmax(1) == LABELS[kept]).mean() == after["accuracy"] > 0.8
    else:
        assert np.mean((served - X[kept, :3]) ** 2) == pytest.approx(after["loss"], rel=1e-3)


def test_only_the_last_circle_layers_change(tmp_path):
    path, out = circle.dense(tmp_path / "net.circle", [8, 16, 3], softmax=True), tmp_path / "out.circle"
    assert "51 weights can be trained; training stops at operator 0" in run_cli("inspect", path, "--layers", 1).stdout
    (data := tmp_path / "data.npz").write_bytes(npz(x=X, labels=LABELS))
    assert run_cli("train", path, data, "-o", out, "--epochs", 2).returncode == 0
    pairs = zip(*(parse(file.read_bytes()).buffers[1:] for file in (path, out)), strict=True)
    assert [np.array_equal(before.data, after.data) for before, after in pairs] == [True, True, False, False]


def test_a_circle_model_that_onert_cannot_train_is_refused(tmp_path):
    circle.dense(tmp_path / "net/1/model.circle", [8, 3], rows=4)
    with serving(tmp_path) as server:
        assert_error(server.post("/models/net/train", content=npz(x=X, labels=LABELS)), 409, "first axis")
