"""What every engine must do."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from modelpool.runtime import ClosedError, InvalidInputError, LoadError, Tracer, load
from modelpool.runtime.engines import ENGINES, companions
from support import exports
from support.browser import chromium, follow, press, shows, watched_page
from support.server import assert_error, eventually, serving

CASES = [(suffix, {}) for suffix in (*exports.SUFFIXES, *exports.TABULAR)] + [
    (".onnx", {"isolate": True}),
    (".onnx", {"engine": "openvino"}),
]


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 16), np.float32)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
    assert np.shape(got) == expected.shape


def is_our_worker(process):
    return process["ppid"] == os.getpid() and "workers.fork_server" in str(process["cmdline"])


def test_no_engine_is_left_out():
    known = {*exports.SUFFIXES, *exports.TABULAR, ".pkl", ".xgb", ".lgb"}  # the last three are other names for those
    assert {suffix for engine in ENGINES.values() for suffix in engine.suffixes} == known | {
        "MLmodel"
    }  # see test_pyfunc.py


@pytest.mark.parametrize(
    ("suffix", "options"), CASES, ids=[" ".join([suffix, *options]) for suffix, options in CASES], scope="class"
)
class TestEngine:
    @pytest.fixture(scope="class")
    def program(self, files, suffix, options):
        with load(files[suffix], trust=True, verification="full", **options) as program:
            yield program

    @pytest.fixture(scope="class")
    def direct(self, files, suffix, options):
        return exports.direct(files[suffix])

    @pytest.fixture
    def predictor(self, program):
        with program.predictor() as predictor:
            yield predictor

    def test_metadata(self, program):
        ((given,), (result,)) = program.method().inputs, program.method().outputs
        assert (given.dtype, len(result.shape)) == (
            "float64" if given.nullable else "float32",
            1 + (program.engine not in ("lightgbm", "catboost")),
        )
        assert given.shape == (-1, 16) or given.max_shape == (exports.MOST_ROWS, 16)
        assert {"verify", "import"} < program.phases_ms.keys()

    def test_answers_are_the_engines_own(self, predictor, direct):
        answers = [(predictor(rows(count)), count) for count in (1, 5, 5, 2, 64, 1)]
        for answer, count in answers:
            assert_close(answer, direct(rows(count)))

    def test_handles(self, predictor, direct):
        predictor.input(0).set(rows(2))
        predictor.output(0).bind(target := np.empty(direct(rows(2)).shape, predictor.output(0).spec.dtype))
        predictor.run()
        assert_close(target, direct(rows(2)))

    def test_bad_input_harms_no_later_run(self, predictor, direct):
        for bad in (np.ones((1, 15)), np.ones((1, 17)), np.ones(16), [["a"] * 16], np.ones((1, 16), complex)):
            with pytest.raises(InvalidInputError):
                predictor(bad)
        assert_close(predictor(rows(1)), direct(rows(1)))

    def test_trace_and_plan(self, program, predictor, direct):
        tracer = Tracer()
        (answer,) = predictor.run([rows(3)], tracer=tracer).values()
        assert_close(answer, direct(rows(3)))
        operators, run = tracer.traces[0].operators, tracer.traces[0].stages[-1]
        assert len(operators) >= 2
        assert sum(operator.estimated_cost for operator in operators) == pytest.approx(1)
        for operator in operators:
            assert operator.preferred_compute_unit in ("cpu", "xnnpack")
            assert run.start_us <= operator.start_us <= operator.end_us <= run.end_us + 1
        assert program.uncosted_plan()

    def test_shrink_keeps_it_ready(self, predictor, direct):
        predictor(rows(64))
        predictor.clear_intermediates()
        assert predictor.shrink() >= 0
        assert_close(predictor(rows(2)), direct(rows(2)))

    def test_clones_under_concurrency(self, program, direct):
        def ask(seed):
            with program.predictor() as clone:
                return [clone(rows(1 + seed, seed)) for _ in range(30)]

        with ThreadPoolExecutor(3) as threads:
            for seed, answers in enumerate(threads.map(ask, range(3))):
                assert_close(answers, np.stack([direct(rows(1 + seed, seed))] * 30))

    def test_close_ends_its_workers(self, program):
        predictor = program.predictor()
        program.close()
        with pytest.raises(ClosedError):
            predictor(rows(1))
        eventually(lambda: not [one for one in psutil.process_iter(["ppid", "cmdline"]) if is_our_worker(one.info)])


@pytest.mark.parametrize("suffix", [*exports.SUFFIXES, *exports.TABULAR])
def test_a_file_that_is_cut_short_is_refused(files, suffix, tmp_path):
    whole = [files[suffix], *companions(files[suffix])]
    for damaged in whole:
        for file in whole:
            shutil.copy(file, tmp_path)
        content = damaged.read_bytes()
        (tmp_path / damaged.name).write_bytes(content[: len(content) // 2 if damaged == whole[0] else -8])
        with pytest.raises(LoadError, match=files[suffix].name) as caught:
            load(tmp_path / files[suffix].name, trust=True)
        assert "/tmp" not in str(caught.value)


@pytest.mark.parametrize("suffix", [".json", ".pdmodel", ".xml"])
def test_another_models_weights_are_refused(files, suffix, tmp_path):
    other = exports.dense(tmp_path / files[suffix].name, (16, 64, 4))
    shutil.copy(files[suffix], other)
    with pytest.raises(LoadError, match="another model's"):
        load(other)


def test_one_server_holds_them_all(files, tmp_path):
    (tmp_path / "broken.circle").write_bytes(files[".circle"].read_bytes()[:-200])
    files[".joblib"].with_suffix(".toml").touch()
    (tmp_path / "notes.json").write_text("{}")
    shutil.copy(files[".onnx"], tmp_path / "converted.onnx")
    (tmp_path / "converted.toml").write_text('engine = "OpenVINO"')
    served = {path.stem: path for path in files.values()} | {"converted": files[".onnx"]}
    with (
        serving(files[".onnx"].parent, tmp_path, "--trust-models", wait=600) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        states = {row["name"]: (row["state"], row["engine"]) for row in server.get("/models").json()["models"]}
        assert states.pop("broken") == ("failed", "onert")
        assert states.keys() == served.keys()
        assert set(states.values()) == {("ready", name) for name in ENGINES.keys() - {"genai", "mlflow"}}
        asked = [(name, rows(1 + seed % 3, seed)) for seed in range(24) for name in served]
        answers = clients.map(lambda pair: server.outputs(pair[0], pair[1].tolist()), asked)
        engines = {name: exports.direct(path) for name, path in served.items()}
        for (name, x), answer in zip(asked, answers, strict=True):
            assert_close(*answer.values(), engines[name](x))
        for name in served:
            assert_error(server.predict(name, [[0] * 17]), 400, "16")
            assert server.get(f"/models/{name}/plan").json()["operators"][0]["estimated_cost"] is not None
            assert server.meta(name)["pool"]["isolated"] == (states[name][1] not in ("onnxruntime", "lightgbm"))
        with chromium() as browser, watched_page(browser) as page:
            for name in served:
                trace = server.get(f"/traces/{server.predict(name, rows(1).tolist(), trace=True).json()['trace_id']}")
                page.goto(f"{server.url}/#/traces/{trace.json()['id']}")
                shows(page, f"Trace of {name}")
                press(page, trace.json()["operators"][0]["operator_name"])
                shows(page, "Runs on")
                page.goto(f"{server.url}/#/models/{name}")
                shows(page, "Group by type")
            follow(page, "Memory")
            press(page, "Shrink")
            shows(page, re.compile(r"Released [1-9]"))
        assert all(server.outputs(name, rows(1).tolist()) for name in served)
