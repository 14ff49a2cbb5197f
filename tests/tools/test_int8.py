"""Calibrated int8: fitting a tolerance, keeping the result with the version, and watching it."""

import shutil
import tomllib

import numpy as np
import onnxruntime as ort
import pytest

from modelpool.runtime.core.accuracy import relative_error
from modelpool.runtime.library.quantised import read_record, with_record
from modelpool.runtime.tools.tuning.calibration import Calibration
from modelpool.runtime.tools.tuning.layers import most_harmful_first
from support import models
from support.server import eventually, run_cli, serving

RANDOM = np.random.default_rng(0)
ROWS, LIVE = RANDOM.uniform(-1, 1, (2, 64, 16)).astype("f4")


def weights(*shape):
    return (RANDOM.standard_normal(shape) / shape[0] ** 0.5).astype("f4")


def wide_network():
    """Nearly all of its time goes to one product, so int8 is surely faster."""
    body = "h = MatMul(x, a) i = Tanh(h) j = MatMul(i, b) k = Tanh(j) y = MatMul(k, c)"
    arrays = {"a": weights(16, 2560), "b": weights(2560, 2560), "c": weights(2560, 16)}
    return models.build(f"(float[N, 16] x) => (float[N, 16] y) {{ {body} }}", **arrays)


def run(graph, rows):
    return ort.InferenceSession(graph).run(None, {"x": rows})[0]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = models.save(wide_network(), tmp_path_factory.mktemp("int8") / "net.onnx")
    np.savez(samples := path.with_name("samples.npz"), x=ROWS)
    path.with_suffix(".toml").write_text('clones = 1\nbatching = "off"\n')
    done = run_cli("tune", path, "--example", samples, "--tolerance", 0.2, "--seconds", 0.1, "--cpus", 1)
    assert "on 32 samples" in done.stdout, done.stderr
    assert "precision" not in tomllib.loads(path.with_suffix(".toml").read_text())["tuned"]
    return path


@pytest.fixture(scope="module")
def server(tuned, tmp_path_factory):
    home, kept = tmp_path_factory.mktemp("served"), tuned.with_suffix(".int8")
    for name in ("drifting", "damaged", "wrong", "declined"):
        shutil.copy(tuned, home / f"{name}.onnx")
    for name in ("drifting", "retrained", "declined"):
        shutil.copy(kept, home / f"{name}.int8")
    models.save(models.dense(16), home / "retrained.onnx")
    (home / "damaged.int8").write_bytes(kept.read_bytes()[:9999])
    (home / "declined.toml").write_text('precision = "float32"')
    narrow = Calibration(tuned, [{"x": ROWS / 100}])
    (home / "wrong.int8").write_bytes(with_record(narrow.quantised(narrow.layers), read_record(kept)))
    with serving(home, "--cpus", 2, "--poll-interval", 0.1) as server:
        server.home = home
        yield server


def test_a_pushed_version_runs_in_int8_and_no_caller_changes_anothers_answer(server, tuned):
    assert not run_cli("push", "pushed", tuned, "--url", server.url).returncode
    alone = [server.outputs("pushed", [row]) for row in LIVE.tolist()[:8]]
    got = np.float32([one["y"][0] for one in alone])
    np.testing.assert_allclose(got, run(tuned.with_suffix(".int8"), LIVE[:8]), atol=1e-5)
    assert 1e-4 < relative_error(got, run(tuned, LIVE[:8])) < 0.2
    eventually(
        lambda: server.outputs("pushed", LIVE[:1].tolist()) and server.meta("pushed")["load"]["accuracy"]["checks"]
    )
    load = server.meta("pushed")["load"]
    assert (load["precision"], load["accuracy"]["tolerance"], "32 held-out" in load["tuning"]) == ("int8", 0.2, True)
    assert 0 < server.metric("modelpool_live_error", model="pushed") < 0.2
    together = server.at_once("pushed", [LIVE[:1] * 1e6, LIVE[:1] * np.nan, *LIVE[:8, None]])
    assert together[2:] == alone
    assert np.isnan(np.array(together[1]["y"], float)).all()


def test_traffic_unlike_the_samples_is_noticed_and_gets_the_exact_model(server, tuned):
    rows = LIVE[:4] * np.float32([[1], [30], [30], [30]])
    exact = run(tuned, rows)
    assert relative_error(np.float32(server.outputs("drifting", rows.tolist())["y"]), exact) > 0.2
    eventually(lambda: np.allclose(server.outputs("drifting", rows.tolist())["y"], exact, atol=1e-4))
    load = server.meta("drifting")["load"]
    assert (load["precision"], "over the tolerance of 0.2" in load["tuning"]) == ("float32", True)
    assert server.metric("modelpool_live_error", model="drifting") > 0.2
    assert '"drifting" runs at full precision' in server.log
    assert server.post("/models/drifting/shrink").is_success


@pytest.mark.parametrize(
    ("name", "why"),
    [("retrained", "another model"), ("damaged", "damaged"), ("wrong", "further"), ("declined", "settings")],
)
def test_a_graph_that_does_not_fit_is_not_used(server, name, why):
    got = server.outputs(name, LIVE.tolist())["y"]
    np.testing.assert_allclose(got, run(server.home / f"{name}.onnx", LIVE), atol=1e-5)
    assert why in server.meta(name)["load"]["tuning"]


def test_convolutions_run_in_int8_and_the_layer_that_loses_most_is_found(tmp_path):
    body = "a = Conv(x, u) b = Relu(a) c = Conv(b, v) d = Add(b, c) e = GlobalAveragePool(d) f = Flatten(e)"
    # The last product reads small changes on top of a large offset.
    body += " g = Add(f, offset) h = MatMul(g, w) y = Sub(h, back)"
    w, offset = weights(8, 4), np.full(8, 100, "f4")
    arrays = {"u": weights(8, 3, 1, 1), "v": weights(8, 8, 1, 1), "w": w, "offset": offset, "back": offset @ w}
    path = models.save(
        models.build(f"(float[N, 3, 4, 4] x) => (float[N, 4] y) {{ {body} }}", **arrays), tmp_path / "m.onnx"
    )
    images = RANDOM.uniform(-1, 1, (64, 3, 4, 4)).astype("f4")
    calibration, exact = Calibration(path, [{"x": images}]), run(path, images)
    worst, *rest = most_harmful_first(calibration, calibration.layers, [{"x": images}], [{"y": exact}])
    assert worst == calibration.layers[-1]
    assert relative_error(run(calibration.quantised(rest), images), exact) < 0.05
    assert relative_error(run(calibration.quantised([worst, *rest]), images), exact) > 0.05
    (options := ort.SessionOptions()).optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ort.InferenceSession(calibration.quantised(rest), options)
    assert (tmp_path / "optimised.onnx").read_bytes().count(b"QLinearConv") >= 2
