"""Engines that keep state of their own lend each session a clone."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino
import openvino.opset13 as ops
import pytest
import torch
from openvino.op.util import Variable, VariableInfo

from modelpool.runtime import load
from support import exports
from support.server import assert_error, eventually, serving

NAMES = {"pte": "model.pte", "pt2": "model.pt2", "xml": "model.xml"}


class Decaying(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 4))

    def forward(self, x):
        return self.total.mul_(0.5).add_(x) + 0


def decaying_in_openvino():
    x, info = ops.parameter([1, 4], np.float32, name="x"), VariableInfo()
    info.data_shape, info.data_type, info.variable_id = openvino.PartialShape([1, 4]), openvino.Type.f32, "total"
    before = openvino.op.read_value(ops.constant(np.zeros((1, 4), np.float32)).output(0), variable := Variable(info))
    total = ops.add(ops.multiply(before, ops.constant(np.full(1, 0.5, np.float32))), x)
    return openvino.Model([ops.result(total)], [openvino.op.assign(total, variable)], [x], "decaying")


def lone_run(steps):
    module = Decaying()
    return [module(torch.from_numpy(x)).numpy() for x in steps]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, program = tmp_path_factory.mktemp("state"), exports.exported(Decaying(), torch.ones(1, 4), free_rows=False)
    for name in NAMES:
        (home / name / "1").mkdir(parents=True)
    torch.export.save(program, home / "pt2/1/model.pt2")
    exports.save_pte(home / "pte/1/model.pte", {"forward": program}, delegated=())
    openvino.save_model(decaying_in_openvino(), home / "xml/1/model.xml", compress_to_fp16=False)
    return home


@pytest.fixture(scope="module")
def server(home):
    with serving(home, "--trust-models") as server:
        yield server


def begin(server, name):
    return server.post(f"/models/{name}/sessions").json()["session"]


@pytest.mark.parametrize("name", NAMES)
def test_interleaved_sessions_equal_their_lone_runs_through_a_swap_and_a_shrink(server, home, name):
    steps, ids = np.random.default_rng(0).random((50, 5, 1, 4), np.float32), [begin(server, name) for _ in range(50)]

    def take_step(caller, at):
        options = {"session": ids[caller], "trace": (caller, at) == (3, 1)}
        return next(iter(server.outputs(name, steps[caller, at].tolist(), **options).values()))

    answers = []
    with ThreadPoolExecutor(8) as threads:
        for at in range(5):
            answers.append([*threads.map(take_step, range(50), [at] * 50)])
            if at == 1:
                assert server.post("/shrink").is_success
                assert server.get(f"/models/{name}/plan").json()["operators"]
            if at == 2:
                shutil.copytree(home / name / "1", home / name / "2")
                assert server.post(f"/models/{name}/load").is_success
    np.testing.assert_allclose(np.swapaxes(answers, 0, 1), [*map(lone_run, steps)], atol=1e-6)
    assert server.states(name) == {"2": "ready", "1": "unloading"}
    assert server.metric("modelpool_session_bytes", model=name) >= 50 * 16
    assert_error(server.predict(name, [[1, 2, 3, 4]]), 409, "session")


def test_a_session_whose_state_is_lost_ends_and_says_so(home):
    with serving(home / "xml") as server:
        session, x = begin(server, "xml"), [[1, 2, 3, 4]]
        assert_error(server.predict("xml", [[1]], session=session), 400, "shape")
        assert server.predict("xml", x, session=session).is_success
        (worker,) = server.workers()
        worker.kill()
        eventually(lambda: server.workers() not in ([], [worker]))
        assert_error(server.predict("xml", x, session=session), 500, "state was lost", "the session has ended")
        assert_error(server.predict("xml", x, session=session), 404, "unknown session")
        assert [*server.outputs("xml", x, session=begin(server, "xml")).values()] == [x]


def test_each_predictor_of_the_library_has_a_state_of_its_own(home):
    x = np.ones((1, 4), np.float32)
    with load(home / "xml/1") as program:
        one, other = program.predictor(), program.predictor()
        assert [one(x)[0, 0], one(x)[0, 0], other(x)[0, 0]] == [1, 1.5, 1]
