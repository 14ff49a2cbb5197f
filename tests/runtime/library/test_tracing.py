import tempfile

import numpy as np
import pytest

from modelpool.runtime import ConflictError, InvalidInputError, Tracer, load
from support import models


def trace_of(model, inputs):
    tracer = Tracer()
    with load(model.SerializeToString()) as program:
        np.testing.assert_equal(program.predictor().run(inputs, tracer=tracer), models.direct(model, inputs))
    return tracer.traces[0]


def test_the_heavy_operator_is_on_top():
    trace = trace_of(models.lopsided(), {"x": np.ones((2048, 512), np.float32)})
    assert [operator.output_names for operator in trace.operators] == [["a"], ["heavy"], ["y"]]
    assert trace.costliest(1)[0].operator_name == next(iter(trace.by_type())) == "MatMul"
    assert trace.costliest(1)[0].metadata["output_shapes"] == [[2048, 512]]
    assert sum(operator.estimated_cost for operator in trace.operators) == pytest.approx(1)
    run = trace.stages[-1]
    assert run.start_us <= trace.operators[0].start_us < trace.operators[-1].end_us <= run.end_us


def test_a_loop_is_one_operator():
    trace = trace_of(models.slow(), {"steps": np.int64([20])})
    assert sorted(operator.operator_name for operator in trace.operators) == ["Loop", "Min", "ReduceMax", "Sub"]


def test_a_branch_is_one_operator():
    model = models.build("""(float[2] x, bool c) => (float[2] y) {
        a = Neg(x)
        b = If(c) <then_branch = t () => (float[2] o) { o = Neg(a) }, else_branch = e () => (float[2] p) { p = Abs(a) }>
        y = Neg(b)
    }""")
    trace = trace_of(model, {"x": np.float32([1, 2]), "c": np.array(True)})
    assert [operator.output_names for operator in trace.operators] == [["a"], ["b"], ["y"]]


def test_the_plan_lists_what_is_left_after_optimisation():
    weights = {"w": np.ones((3, 3), np.float32), "b": np.ones(3, np.float32)}
    model = models.build("(float[N, 3] x) => (float[N, 3] y) { m = MatMul(x, w) s = Add(m, b) y = Relu(s) }", **weights)
    with load(model.SerializeToString()) as program:
        (fused,) = program.plan()
    assert (fused.operator_name, fused.output_names, fused.estimated_cost) == ("FusedGemm", ["y"], 1)
    assert (fused.preferred_compute_unit, fused.supported_compute_units, fused.start_us) == ("cpu", ["cpu"], None)


def test_a_plan_has_no_costs_if_nothing_could_run():
    picky = models.build("(float[N, M] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=np.ones((7, 1), np.float32))
    with load(picky.SerializeToString()) as program:
        assert [(operator.operator_name, operator.estimated_cost) for operator in program.plan()] == [("MatMul", None)]


def test_a_replaced_file_is_never_traced_in_the_loaded_models_place(tmp_path):
    with load(models.save(models.scale(2), tmp_path / "m.onnx")) as program:
        models.save(models.scale(3), tmp_path / "m.onnx")
        with pytest.raises(ConflictError, match="has changed"):
            program.predictor().run([[[1, 1]]], tracer=Tracer())


def test_tracing_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tracer = Tracer(max_traces=2)
    with load(models.lookup().SerializeToString()) as program:
        for index in range(3):
            program.predictor().run([[index]], tracer=tracer)
        with pytest.raises(InvalidInputError):
            program.predictor().run([[99]], tracer=tracer)
    assert len(tracer.traces) == 2
    assert not list(tmp_path.iterdir())


def test_shrinking_frees_scratch_and_keeps_the_model_ready():
    with load(models.hungry().SerializeToString()) as program:
        predictor = program.predictor()
        predictor.input(0).set([100])
        predictor.run()
        assert program.scratch_bytes() >= 100e6
        assert predictor.shrink() > 0
        assert program.scratch_bytes() < 100e6
        predictor.clear_intermediates()
        with pytest.raises(ConflictError, match="no value"):
            predictor.output(0).get()
        assert predictor.run() == {"y": 1}
