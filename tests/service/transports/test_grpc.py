"""gRPC follows the rules that HTTP does. tests/service/dialects has Triton's and KServe's own clients."""

import json
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Event

import grpc
import numpy as np
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from modelpool.service.transports.grpc.messages import message_class
from support import models, tasks
from support.programs import ROOT, call, need
from support.samples import images
from support.server import eventually, serving

Code = grpc.StatusCode
PATHS = [
    "/inference.GRPCInferenceService/ModelInfer",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
TYPED = {
    "bool": ("BOOL", "bool_contents", [True, False]),
    "int8": ("INT8", "int_contents", [-128, 127]),
    "uint32": ("UINT32", "uint_contents", [0, 2**32 - 1]),
    "int64": ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
    "uint64": ("UINT64", "uint64_contents", [0, 2**64 - 1]),
    "float32": ("FP32", "fp32_contents", [float(np.float32(0.1)), float("inf")]),
    "float64": ("FP64", "fp64_contents", [0.1, 5e-324]),
    "string": ("BYTES", "bytes_contents", [b"", "é".encode()]),
}


def method(channel, name):
    codecs = message_class(f"{name}Request").SerializeToString, message_class(f"{name}Response").FromString
    return channel.unary_unary(f"/inference.GRPCInferenceService/{name}", *codecs)


def request(model, datatype, field, values, name="x", shape=None):
    tensor = {"name": name, "datatype": datatype, "shape": shape or [1, len(values)], "contents": {field: values}}
    return message_class("ModelInferRequest")(model_name=model, inputs=[tensor])


def slow(steps=10**12):
    return request("slow", "INT64", "int64_contents", [steps], models.slow().graph.input[0].name, [1])


def refusal(function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    return caught.value.code(), caught.value.details()


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    home = tmp_path_factory.mktemp("grpc")
    tasks.embedder(home / "embed")
    (tasks.image_classifier(home / "see") / "handler.py").write_text("def after(label): return {'verdict': label}")
    (home / "chain").mkdir()
    (home / "chain/pipeline.toml").write_text('[[step]]\nmodel = "embed"')
    with serving(zoo, home, "--grpc-port", 0, "--max-body", "1MB", "--trust-models") as server:
        yield server


@pytest.fixture(scope="module")
def infer(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield method(channel, "ModelInfer")


def test_the_compiled_protocol_is_the_written_one(tmp_path):
    folder = ROOT / "service/transports/grpc"
    call(sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", f"-o{tmp_path}/new.pb", "inference.proto")
    assert (tmp_path / "new.pb").read_bytes() == (folder / "inference.pb").read_bytes(), "run make proto"


@pytest.mark.parametrize("model", TYPED)
def test_typed_contents_come_back_whole(infer, model):
    datatype, field, values = TYPED[model]
    (output,) = infer(request(model, datatype, field, values)).outputs
    assert (output.datatype, list(output.shape), list(getattr(output.contents, field))) == (datatype, [1, 2], values)


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (request("int8", "INT8", "int_contents", [1, 300]), Code.INVALID_ARGUMENT, "300 is out of range"),
        (request("int8", "INT8", "fp32_contents", [1, 2]), Code.INVALID_ARGUMENT, "all in int_contents"),
        (request("int8", "INT8", "int_contents", [1], shape=[1, 2]), Code.INVALID_ARGUMENT, "needs 2 values"),
        (request("int9", "INT8", "int_contents", [1, 2]), Code.NOT_FOUND, 'did you mean "int8"'),
        (request("float64", "FP64", "fp64_contents", [0] * 200_000), Code.RESOURCE_EXHAUSTED, "1000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_has_its_code_and_its_cause(infer, message, code, cause):
    got, details = refusal(infer, message)
    assert (got, cause in details) == (code, True), details


@pytest.mark.parametrize("seed", range(4))
def test_calls_that_arrive_together_get_what_they_get_alone(server, infer, seed):
    choices = random.Random(seed)

    def message(number):
        rows, is_wrong = choices.choice([1, 1, 2]), choices.random() < 0.1
        width = choices.choice([63, 64]) if is_wrong else 64
        values = [choices.randrange(17) for _ in range(rows * width - (is_wrong and width == 64))]
        one = request("forest", "FP32", "fp32_contents", values, "X", [rows, width])
        one.id = f"call {number}"
        if choices.random() < 0.5:
            one.inputs[0].ClearField("contents")
            one.raw_input_contents.append(np.float32(values).tobytes())
        if choices.random() < 0.2:
            one.outputs.add(name=choices.choice(["label", "nothing"]))
        return one

    def outcome(call):
        return (call.code(), call.details()) if call.exception() else call.result()

    messages = [*map(message, range(150))]
    expected = [outcome(infer.future(one)) for one in messages]
    runs = server.metric("modelpool_batch_size_count", model="forest")
    server.process.send_signal(signal.SIGSTOP)
    calls = [*map(infer.future, messages)]
    server.process.send_signal(signal.SIGCONT)
    assert [*map(outcome, calls)] == expected
    assert server.metric("modelpool_batch_size_count", model="forest") - runs < 100


def test_tasks_handlers_and_pipelines(server, infer):
    reply, outcome = infer.with_call(
        request("chain", "BYTES", "bytes_contents", [b"A cat."], "text", [1]), metadata=[("x-request-id", "mine")]
    )
    np.testing.assert_allclose(reply.outputs[0].contents.fp32_contents, tasks.embedding("A cat."), atol=1e-5)
    assert (reply.parameters["members"].string_param, dict(outcome.trailing_metadata())) == (
        "embed=1",
        {"x-request-id": "mine"},
    )
    assert server.metric("modelpool_requests_total", model="chain", status="200") == 1
    (verdict,) = infer(request("see", "BYTES", "bytes_contents", [image := images()["jpeg"]], "image", [1])).outputs
    assert [verdict.contents.bytes_contents[0].decode()] == server.post("/models/see/predict", content=image).json()[
        "outputs"
    ]["verdict"]


def test_grpcurl_needs_no_proto_file(server):
    grpcurl = need("grpcurl", "grpcurl"), "-plaintext"
    body = {
        "model_name": "int8",
        "inputs": [{"name": "x", "datatype": "INT8", "shape": [1, 2], "contents": {"int_contents": [3, 4]}}],
    }
    reply = json.loads(call(*grpcurl, "-d", json.dumps(body), server.grpc, "inference.GRPCInferenceService/ModelInfer"))
    assert reply["outputs"][0]["contents"] == {"intContents": [3, 4]}
    assert json.loads(call(*grpcurl, server.grpc, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_keys_and_tls(tmp_path):
    (authority := trustme.CA()).issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "both.pem"
    )
    flags = "--grpc-port", 0, "--api-key", "user", "--admin-key", "admin", "--ssl-certfile", tmp_path / "both.pem"
    with serving(models.save(models.scale(2), tmp_path / "m.onnx"), *flags, scheme="https", verify=False) as server:
        channel = grpc.secure_channel(server.grpc, grpc.ssl_channel_credentials(authority.cert_pem.bytes()))
        user, admin = ({"metadata": [("authorization", f"Bearer {key}")]} for key in ("user", "admin"))
        message, unload = (
            request("m", "FP32", "fp32_contents", [1, 2]),
            message_class("RepositoryModelUnloadRequest")(model_name="m"),
        )
        assert method(channel, "ServerLive")(message_class("ServerLiveRequest")()).live
        assert refusal(method(channel, "ModelInfer"), message)[0] == Code.UNAUTHENTICATED
        assert list(method(channel, "ModelInfer")(message, **user).outputs[0].contents.fp32_contents) == [2, 4]
        assert refusal(method(channel, "RepositoryModelUnload"), unload, **user)[0] == Code.PERMISSION_DENIED
        method(channel, "RepositoryModelUnload")(unload, **admin)
        assert refusal(method(channel, "ModelInfer"), message, **user)[0] == Code.UNAVAILABLE


def test_deadlines_cancellation_overload_and_draining(tmp_path):
    flags = "--grpc-port", 0, "--clones", 1, "--max-queue", 1, "--shutdown-grace", 1, "--timeout", 4
    with (
        serving(models.save(models.slow(), tmp_path / "slow.onnx"), *flags) as server,
        grpc.insecure_channel(server.grpc) as channel,
    ):
        infer, health = method(channel, "ModelInfer"), health_pb2_grpc.HealthStub(channel)
        assert refusal(infer, slow(), timeout=0.2)[0] == Code.DEADLINE_EXCEEDED
        eventually(lambda: server.metric("modelpool_requests_total", status="504") == 1)
        assert infer(slow(1)).outputs
        running = [infer.future(slow()) for _ in range(2)]
        eventually(lambda: server.metric("modelpool_queue_depth") == 1)
        assert refusal(infer, slow(1))[0] == Code.RESOURCE_EXHAUSTED
        left = server.metric("modelpool_requests_total", status="499")
        assert all(one.cancel() for one in running)
        eventually(lambda: server.metric("modelpool_requests_total", status="499") == left + 2)
        in_hand = infer.future(slow())
        server.process.send_signal(signal.SIGTERM)
        eventually(
            lambda: health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.NOT_SERVING
        )
        assert ("--timeout" in refusal(in_hand.result)[1], server.process.wait(20)) == (True, 0)


def test_grpc_and_http_share_batches(tmp_path):
    flags = "--grpc-port", 0, "--cpus", 1, "--batching", "on"
    models.save(models.slow(), tmp_path / "slow.onnx")
    tasks.embedder(tmp_path / "embed")
    with (
        serving(tmp_path, *flags, "--isolate") as server,
        grpc.insecure_channel(server.grpc) as channel,
        ThreadPoolExecutor() as threads,
    ):
        with server.hanging("slow"), server.hanging("slow"):
            eventually(lambda: server.meta("slow")["pool"]["queued"])  # so the other has the only CPU
            first = method(channel, "ModelInfer").future(
                request("embed", "BYTES", "bytes_contents", [b"cat"], "text", [1])
            )
            second = threads.submit(server.outputs, "embed", "rain")
            eventually(lambda: server.meta("embed")["pool"]["queued"] == 2)
        np.testing.assert_allclose(first.result().outputs[0].contents.fp32_contents, tasks.embedding("cat"), atol=1e-5)
        np.testing.assert_allclose(second.result()["embedding"][0], tasks.embedding("rain"), atol=1e-5)
        assert server.meta("embed")["pool"]["largest_batch"] == 2


def test_a_client_that_reads_no_replies_is_bounded_and_dropped(tmp_path):
    flags = "--grpc-port", 0, "--max-queue-bytes", "40MB", "--upload-timeout", 3
    message = message_class("ModelInferRequest")(
        inputs=[{"name": "x", "datatype": "FP32", "shape": [1, 10**6]}], raw_input_contents=[bytes(4 * 10**6)]
    )
    with (
        serving(models.save(models.identity(), tmp_path / "m.onnx"), *flags) as server,
        grpc.insecure_channel(server.grpc, [("grpc.http2.bdp_probe", 0)]) as deaf,
        grpc.insecure_channel(server.grpc) as channel,
    ):
        send = deaf.unary_stream("/inference.GRPCInferenceService/ModelInfer")  # which reads only when it is asked to
        calls = []
        for count in range(1, 9):
            calls.append(send(message.SerializeToString()))
            eventually(lambda: server.metric("modelpool_requests_total") == count)  # noqa: B023
        assert server.metric("modelpool_requests_total", status="429") >= 3
        assert 0 < server.metric("modelpool_held_body_bytes") <= 40e6
        assert method(channel, "ModelInfer")(request("m", "FP32", "fp32_contents", [1, 2])).outputs
        eventually(lambda: server.metric("modelpool_held_body_bytes") == 0)
        assert refusal(list, calls[0])[0] == Code.UNAVAILABLE
        assert method(channel, "ModelInfer")(message).raw_output_contents == message.raw_input_contents


def silence(until):
    until.wait()
    yield from ()


def test_a_message_that_never_arrives_times_out():
    with serving("--grpc-port", 0, "--upload-timeout", 0.2) as server, grpc.insecure_channel(server.grpc) as channel:
        for path in PATHS:
            code, details = refusal(list, channel.stream_stream(path)(silence(end := Event()), timeout=20))
            end.set()
            assert (code, "--upload-timeout" in details) == (Code.DEADLINE_EXCEEDED, True), path


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def stall_uploads(address, path, calls, size):
    """Speaks HTTP/2, to send as much of each message as flow control allows, but never its last byte."""
    host, port = address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=20)
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": host}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    head = b"".join(b"\0%c%b%c%b" % (len(key), key.encode(), len(one), one.encode()) for key, one in fields.items())
    unsent = dict.fromkeys(range(1, 2 * calls, 2), memoryview(b"\0" + size.to_bytes(4) + bytes(size - 1)))
    windows = dict.fromkeys([0, *unsent], 65535)
    connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(4, 1, 0))
    connection.sendall(b"".join(frame(1, 4, stream, head) for stream in unsent))
    connection.settimeout(0.2)
    with suppress(TimeoutError), connection.makefile("rb") as replies:
        while header := replies.read(9):
            payload, stream = replies.read(int.from_bytes(header[:3])), int.from_bytes(header[5:])
            if header[3] == 8:
                windows[stream] += int.from_bytes(payload)
            for stream in unsent:
                while count := min(len(unsent[stream]), windows[0], windows[stream], 16384):
                    connection.sendall(frame(0, 0, stream, unsent[stream][:count]))
                    unsent[stream] = unsent[stream][count:]
                    windows[0] -= count
                    windows[stream] -= count
    return connection


def test_stalled_uploads_are_bounded_together_and_let_small_calls_through(tmp_path):
    flags = "--grpc-port", 0, "--max-body", "4MiB", "--max-queue-bytes", "16MiB", "--upload-timeout", 600
    with serving(models.save(models.scale(2), tmp_path / "m.onnx"), *flags) as server, ExitStack() as stack:
        memory = psutil.Process(server.process.pid).memory_info
        before = memory().rss
        for path in PATHS * 2:
            stack.enter_context(stall_uploads(server.grpc, path, calls=12, size=4_000_000))
        assert memory().rss - before < 48 * 2**20  # the messages come to 384 MB
        channel = stack.enter_context(grpc.insecure_channel(server.grpc))
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=30)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        reply = method(channel, "ModelInfer")(request("m", "FP32", "fp32_contents", [1, 2]), timeout=30)
        assert list(reply.outputs[0].contents.fp32_contents) == [2, 4]


def test_the_calls_that_wait_to_be_read_are_bounded():
    with serving("--grpc-port", 0, "--max-queue-bytes", "1MB") as server, ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(stall_uploads(server.grpc, PATHS[0], calls=700, size=2))
        eventually(lambda: server.metric("modelpool_requests_total", status="429") >= 1400 - 1024 - 2)


def test_the_health_check_refuses_what_it_cannot_answer(server):
    with grpc.insecure_channel(server.grpc) as channel:
        health, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
        assert refusal(health.Check, ask(service="other"))[0] == Code.NOT_FOUND
        assert next(health.Watch(ask(service="other"))).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN
        assert refusal(health.Check, ask(service="x" * 70_000))[0] == Code.RESOURCE_EXHAUSTED
        assert refusal(channel.stream_unary(PATHS[1]), iter([b"", b""]))[0] == Code.INVALID_ARGUMENT
