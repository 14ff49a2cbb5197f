import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from modelpool.runtime import (
    ClosedError,
    ConflictError,
    EngineError,
    InvalidInputError,
    LoadError,
    NotFoundError,
    TooLargeError,
    load,
)
from support import models

A, B = np.float32([[1, 2]]), np.float32([[10, 30]])


@pytest.fixture
def program():
    with load(models.two_inputs().SerializeToString()) as program:
        yield program


def test_describes_its_methods_and_phases(program):
    assert program.method_names == ["forward"]
    first = program.method().inputs[0]
    assert (first.name, first.dtype, first.shape, first.axes) == ("a", "float32", (-1, 2), ("N", None))
    assert {"verify", "optimise", "prepare", "release"} <= set(program.phases_ms)
    program.prepare("forward")
    with pytest.raises(NotFoundError, match='did you mean "forward"'):
        program.prepare("forwards")


def test_runs_by_name_by_position_and_in_short(program):
    expected, predictor = models.direct(models.two_inputs(), {"a": A, "b": B}), program.predictor()
    np.testing.assert_equal(predictor.run({"b": B, "a": A}), expected)
    np.testing.assert_equal(predictor.run([A, B.tolist()]), expected)
    np.testing.assert_equal(predictor.run([A, B], outputs=["diff"]), {"diff": expected["diff"]})
    np.testing.assert_equal(predictor(A, B), expected["sum"])
    with pytest.raises(InvalidInputError, match='input "b": missing'):
        predictor(A)


def test_handles_belong_to_one_clone(program):
    predictor = program.predictor()
    predictor.input("a").set(A)
    predictor.input(1).set(B)
    with pytest.raises(ConflictError, match="no run"):
        predictor.output("sum").get()
    predictor.run()
    np.testing.assert_equal(predictor.output("diff").get(), A - B)
    with pytest.raises(InvalidInputError, match="missing"):
        predictor.clone().run()


def test_a_bound_output_is_written_in_place(program):
    predictor, target = program.predictor(), np.zeros((1, 2), np.float32)
    predictor.output("sum").bind(target)
    assert predictor.run([A, B])["sum"] is target
    np.testing.assert_equal(target, A + B)
    with pytest.raises(InvalidInputError, match=r"shape \[1, 2\], the result \[2, 2\]"):
        predictor.run([np.ones((2, 2)), np.ones((2, 2))])
    with pytest.raises(InvalidInputError, match="expected a float32 array, got float64"):
        predictor.output("sum").bind(np.zeros((1, 2)))


def test_use_after_close(program):
    first, second = program.predictor(), program.predictor()
    handle = second.input("a")
    first.close()
    with pytest.raises(ClosedError):
        first(A, B)
    np.testing.assert_equal(second(A, B), A + B)
    program.close()
    for use in (lambda: second(A, B), second.clone, program.predictor, program.method, lambda: handle.set(A)):
        with pytest.raises(ClosedError):
            use()


def test_closing_waits_for_a_run():
    program, entered = load(models.slow().SerializeToString()), threading.Event()

    class Steps:
        def __array__(self, dtype=None, copy=None):
            entered.set()
            return np.int64([100_000])

    with ThreadPoolExecutor() as threads:
        answer = threads.submit(program.predictor().run, [Steps()])
        entered.wait()
        program.close()
        assert answer.result()["y"] == [100_000]


def test_clones_run_at_once(monkeypatch):
    model, all_inside = models.dense(), threading.Barrier(4, timeout=10)
    rows = np.random.default_rng(0).standard_normal((4, 1, 64), np.float32)
    expected, run = [models.direct(model, {"x": row})["y"] for row in rows], ort.InferenceSession.run

    def run_once_all_have_reached_the_engine(*arguments):
        all_inside.wait()
        return run(*arguments)

    with load(model.SerializeToString()) as program, ThreadPoolExecutor(4) as threads, monkeypatch.context() as patch:
        patch.setattr(ort.InferenceSession, "run", run_once_all_have_reached_the_engine)
        answers = list(threads.map(lambda row: program.predictor()(row), rows))
    np.testing.assert_equal(answers, expected)


def test_full_verification_rejects_what_minimal_loads():
    unsorted = models.build("(float[2] x) => (float[2] y) { y = Neg(h) h = Abs(x) }").SerializeToString()
    assert load(unsorted, verification="minimal").predictor()([1, -2]).tolist() == [-1, -2]
    with pytest.raises(LoadError, match=r"full verification.*topologically"):
        load(unsorted, verification="full")


def test_external_weights(tmp_path):
    path = models.save(models.dense(), tmp_path / "é m.onnx", save_as_external_data=True, location="w.bin")
    row = np.ones((1, 64), np.float32)
    with load(path, verification="full") as program:
        np.testing.assert_equal(program.predictor()(row), models.direct(path, {"x": row})["y"])
        assert program.weight_bytes > 64 * 64 * 4
    (tmp_path / "w.bin").write_bytes(b"\0" * 100)
    with pytest.raises(LoadError, match="can't load it"):
        load(path)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(LoadError, match=r"w\.bin: No such file"):
        load(path)


def test_optional_inputs():
    model = models.build("(optional(float[N]) x) => (bool has) { has = OptionalHasElement(x) }")
    predictor = load(model.SerializeToString()).predictor()
    assert (predictor.run({})["has"], predictor([1.0])) == (False, True)
    defaulted = models.build("(float x, float k) => (float y) { y = Mul(x, k) }", k=np.float32(3))
    predictor = load(defaulted.SerializeToString()).predictor()
    assert (predictor(2), predictor(2, 5)) == (6, 10)


def test_sequences_and_maps():
    sequence = models.build("(seq(float[N]) s, float[N] x) => (seq(float[N]) y) { y = SequenceInsert(s, x) }")
    np.testing.assert_equal(load(sequence.SerializeToString()).predictor()([[1], [2, 3]], [4]), [[1], [2, 3], [4]])
    by_key = models.build("""(map(string, float) m) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(m) }""")
    assert load(by_key.SerializeToString()).predictor()({"b": 2}).tolist() == [[0, 2]]
    row = {"X": np.float32([[5, 3, 1.5, 0.2]])}
    np.testing.assert_equal(
        load(models.iris().SerializeToString()).predictor().run(row), models.direct(models.iris(), row)
    )


def test_unknown_rank_is_not_a_scalar():
    model = models.identity()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    assert load(model.SerializeToString()).predictor()(np.ones((1, 2, 3))).shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (models.dense().SerializeToString()[:5000], "cut short"),
        (b"<!DOCTYPE html><html>", "not an ONNX model"),
        (onnx.ModelProto(ir_version=10).SerializeToString(), "no graph"),
        (models.unary("Nonsense").SerializeToString(), "Nonsense"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(LoadError, match=rf"^bad\.onnx: .*{cause}"):
        load(tmp_path / "bad.onnx")


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("CUDA failure 700: an illegal memory access was encountered", EngineError),
        ("CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED", EngineError),
        ("CUDA failure 2: out of memory", TooLargeError),
        ("indices element out of data bounds", InvalidInputError),
    ],
)
def test_a_device_fault_is_not_the_callers(program, monkeypatch, text, kind):
    def fail(*_):
        raise RuntimeError(text)

    with monkeypatch.context() as patch:
        patch.setattr(ort.InferenceSession, "run", fail)
        with pytest.raises(kind):
            program.predictor().run([A, B])
