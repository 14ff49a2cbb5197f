"""gRPC follows the rules that HTTP does. tests/service/dialects has Triton's and KServe's own clients."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from modelpool.service.transports.grpc.messages import message_class
from support import models, tasks
from support.programs import ROOT, call, need
from support.samples import images
from support.server import eventually, serving

Code = grpc.StatusCode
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
        with server.hanging("slow"):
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


def test_a_message_that_never_arrives_times_out():
    with serving("--grpc-port", 0, "--upload-timeout", 0.2) as server, grpc.insecure_channel(server.grpc) as channel:
        send, messages = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer"), SimpleQueue()
        code, details = refusal(send, iter(messages.get, None), timeout=20)
        messages.put(None)
        assert (code, "--upload-timeout" in details) == (Code.DEADLINE_EXCEEDED, True)
