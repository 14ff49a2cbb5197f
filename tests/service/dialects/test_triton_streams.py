"""Triton's own client, on `ModelStreamInfer`."""

import queue
import signal

import numpy as np
import pytest
import tritonclient.grpc as triton

from support import recurrent, yielding
from support.server import eventually, serving


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("streams")
    yielding.counting(home / "counting")
    (home / "tally").mkdir()
    (home / "tally/handler.py").write_text(recurrent.TALLY.format(decay=0.5))
    return home


@pytest.fixture(scope="module")
def server(home):
    with serving(home, "--trust-models", "--grpc-port", 0) as server:
        yield server


def open_stream(server):
    client, replies = triton.InferenceServerClient(server.grpc), queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result))
    return client, lambda: replies.get(timeout=30)


def scalars(**values):
    arrays = {name: np.array(value, object if type(value) is str else None) for name, value in values.items()}
    datatypes = {"int64": "INT64", "float64": "FP64", "object": "BYTES"}
    return [
        triton.InferInput(name, [], datatypes[one.dtype.name]).set_data_from_numpy(one) for name, one in arrays.items()
    ]


def is_last(reply):
    return reply.get_response().parameters["triton_final_response"].bool_param


def test_a_handler_that_yields_is_a_decoupled_model(server):
    client, take = open_stream(server)
    with client:
        assert client.get_model_config("counting").config.model_transaction_policy.decoupled
        client.async_stream_infer("counting", scalars(count=3, fail_at=0))
        assert "it broke" in take().message()
        client.async_stream_infer("counting", scalars(count=3), request_id="mine", enable_empty_final_response=True)
        replies = [take() for _ in range(4)]
    assert [reply.as_numpy("at") for reply in replies] == [0, 1, 2, None]
    assert [(reply.get_response().id, is_last(reply)) for reply in replies] == [("mine", False)] * 3 + [("mine", True)]


def test_sequences_keep_their_order(server):
    client, take = open_stream(server)
    with client:
        for at in range(20):
            for sequence in (1, 2, 3):
                marks = {"sequence_id": sequence, "sequence_start": at % 10 == 0, "sequence_end": at % 10 == 9}
                client.async_stream_infer(
                    "tally", scalars(x=float(at * sequence)), request_id=f"{sequence} {at}", **marks
                )
        totals = {reply.get_response().id: reply.as_numpy("total") for reply in (take() for _ in range(60))}
    for sequence in (1, 2, 3):
        assert totals[f"{sequence} 19"] == sum(at * sequence * 0.5 ** (19 - at) for at in range(10, 20))
    assert server.metric("modelpool_sessions") == 0


def test_cancelling_stops_the_work(server, tmp_path):
    client, take = open_stream(server)
    with client:
        client.async_stream_infer("counting", scalars(count=10**9, pause=0.01, mark=str(tmp_path / "mark")))
        take()
        client.stop_stream(cancel_requests=True)
        assert eventually((tmp_path / "mark.ended").exists)


def test_a_shutdown_waits_for_answers_and_not_for_an_idle_stream(home):
    with serving(home, "--trust-models", "--grpc-port", 0, "--shutdown-grace", 0, "--timeout", 300) as server:
        client, take = open_stream(server)
        client.async_stream_infer("counting", scalars(count=20, pause=0.05))
        assert take().as_numpy("at") == 0
        server.process.send_signal(signal.SIGTERM)
        assert [take().as_numpy("at") for _ in range(19)] == [*range(1, 20)]
        assert server.process.wait(30) == 0
        client.close()
