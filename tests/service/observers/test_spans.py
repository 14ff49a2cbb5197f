"""Spans, as an OTLP receiver on loopback gets them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from modelpool.service.transports.grpc.messages import message_class
from support import models
from support.server import eventually, free_port, serving

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.text = [], ""

    def Export(self, request, context):  # noqa: N802
        self.text += str(request)
        self.spans += [span for one in request.resource_spans for scope in one.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def children(self, parent):
        return {span.name: span for span in self.spans if span.parent_span_id == parent}


@contextmanager
def exporting(home, **env):
    receiver, listener = Receiver(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, listener)
    env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"}
    env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_BSP_SCHEDULE_DELAY": "50", "OTEL_SERVICE_NAME": "scoring"}
    listener.start()
    with serving(
        home, "--grpc-port", 0, "--access-log", "--log-format", "json", "--admin-key", "hush", env=env
    ) as server:
        yield server, receiver
    listener.stop(0)


@pytest.fixture
def home(tmp_path):
    models.save(models.scale(2), tmp_path / "m.onnx")
    (tmp_path / "chain").mkdir()
    (tmp_path / "chain/pipeline.toml").write_text('[[step]]\nmodel = "m"')
    return tmp_path


def attributes(span):
    return {one.key: one.value.string_value or one.value.int_value for one in span.attributes}


def test_a_requests_spans_hang_under_its_callers(home):
    with exporting(home) as (server, receiver):
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "authorization": "Bearer hush"}
        server.post(
            "/models/chain/predict?trace=true", json={"inputs": [[31337, 1]]}, headers=headers
        ).raise_for_status()
        with grpc.insecure_channel(server.grpc) as channel:
            tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": [1, 2]}}
            body = message_class("ModelInferRequest")(model_name="m", inputs=[tensor]).SerializeToString()
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(body, metadata=headers.items())
        eventually(lambda: len(receiver.children(bytes.fromhex(PARENT))) == 2 and "Mul" in receiver.text)
        over_http, over_grpc = receiver.children(bytes.fromhex(PARENT)).values()
        assert (over_http.name, over_grpc.name) == (
            "POST /models/{name}/predict",
            "inference.GRPCInferenceService/ModelInfer",
        )
        expected = {"modelpool.model": "chain", "modelpool.version": "1", "http.response.status_code": 200}
        assert attributes(over_http).items() >= expected.items()
        stages = receiver.children(over_http.span_id)
        assert (list(stages), list(receiver.children(stages["run"].span_id))) == (
            ["decode", "queue", "run", "encode"],
            ["m"],
        )
        step = receiver.children(stages["run"].span_id)["m"]
        assert receiver.children(step.span_id)["Mul"].end_time_unix_nano <= step.end_time_unix_nano
        assert all(
            over_http.start_time_unix_nano
            <= one.start_time_unix_nano
            <= one.end_time_unix_nano
            <= over_http.end_time_unix_nano
            for one in stages.values()
        )
        assert ("scoring" in receiver.text, "hush" in receiver.text, "31337.0" in receiver.text) == (True, False, False)
        assert [json.loads(line).get("trace_id") for line in server.log.splitlines()].count(TRACE) == 2


def test_the_standard_sampler_decides(home):
    with exporting(home, OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG="0.25") as (
        server,
        receiver,
    ):
        server.post("/models/m/predict", json={"inputs": [[1, 1]]}, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        for _ in range(400):
            server.outputs("m", [[1, 1]])
        server.post("/models/m/predict", json={"inputs": [[1, 1]]}, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        eventually(lambda: receiver.children(bytes.fromhex(PARENT)))
    roots = [span for span in receiver.spans if not span.parent_span_id]
    assert (50 < len(roots) < 150, sum(span.trace_id.hex() == TRACE for span in receiver.spans)) == (True, 5)
    assert all(len(receiver.children(root.span_id)) == 4 for root in roots)


@pytest.mark.parametrize(("sampler", "expected"), [("always_on", 2), ("traceidratio", 1), ("parentbased_always_on", 0)])
def test_only_a_parent_based_sampler_follows_a_caller_that_is_not_sampled(home, sampler, expected):
    with exporting(home, OTEL_TRACES_SAMPLER=sampler, OTEL_TRACES_SAMPLER_ARG="0.5") as (server, receiver):
        for parent in (f"{TRACE[:16]}{'1' * 16}-{PARENT}-00", f"{TRACE[:16]}{'e' * 16}-{PARENT}-00"):
            server.post("/models/m/predict", json={"inputs": [[1, 1]]}, headers={"traceparent": f"00-{parent}"})
        server.post(
            "/models/m/predict", json={"inputs": [[1, 1]]}, headers={"traceparent": f"00-{'2' * 32}-{'3' * 16}-01"}
        )
        eventually(lambda: receiver.children(bytes.fromhex("3" * 16)))
    assert sum(span.parent_span_id.hex() == PARENT for span in receiver.spans) == expected


def test_each_request_of_a_batch_has_its_handlers_steps(tmp_path):
    models.save(models.scale(2), tmp_path / "m/model.onnx")
    (tmp_path / "m/handler.py").write_text(
        "def before(x: list[list[float]]): return {'x': x}\ndef after(y): return {'y': y}"
    )
    with exporting(tmp_path / "m", MODELPOOL_TRUST_MODELS="1") as (server, receiver):
        for _ in range(2):
            server.at_once("m", [[[1, 1]]] * 6)
        eventually(lambda: sum(span.name == "encode" for span in receiver.spans) == 12)
    steps = [receiver.children(span.span_id) for span in receiver.spans if span.name == "run"]
    assert [[*one] for one in steps if one] == [["before", "run", "after"]] * 12
    assert len({one["before"].start_time_unix_nano // 10_000 for one in steps if one}) > 6


def test_a_collector_that_is_away_costs_no_request(home):
    with serving(
        home, "--shutdown-grace", 0, env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    ) as server:
        assert all(server.predict("m", [[1, 1]]).is_success for _ in range(600))
        server.process.terminate()
        assert server.process.wait(20) == 0


@contextmanager
def http_collector():
    posts = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(
                (self.path, self.headers["content-type"], self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}", posts
        listener.shutdown()


def test_each_named_exporter_gets_the_spans(home):
    with http_collector() as (url, posts):
        env = {"OTEL_TRACES_EXPORTER": "OTLP, zipkin,console,nothing", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"{url}/zipkin"}
        with serving(home, env=env | {"OTEL_BSP_SCHEDULE_DELAY": "50"}) as server:
            server.post(
                "/models/m/predict", json={"inputs": [[1, 1]]}, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"}
            )
            eventually(lambda: len({path for path, *_ in posts}) == 2 and f"0x{TRACE}" in server.log)
            assert 'OTEL_TRACES_EXPORTER: "nothing" is ignored' in server.log
    got = {path: json.loads(body) for path, kind, body in posts if kind == "application/json"}
    assert got["/v1/traces"]["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["traceId"] == TRACE
    assert got["/zipkin"][0]["traceId"] == TRACE


def test_the_named_propagators_find_the_caller(home):
    forms = [
        {"b3": f"{TRACE}-{PARENT}-1"},
        {"X-B3-TraceId": TRACE, "X-B3-SpanId": PARENT, "X-B3-Sampled": "1"},
        {"uber-trace-id": f"{TRACE}:{PARENT}:0:1"},
        {"X-Amzn-Trace-Id": f"Root=1-{TRACE[:8]}-{TRACE[8:]};Parent={PARENT};Sampled=1"},
    ]
    unread = [{"traceparent": f"00-{TRACE}-{PARENT}-01"}, {"uber-trace-id": "x:y"}, {"X-Amzn-Trace-Id": "Root="}]
    env = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}
    with exporting(home, OTEL_PROPAGATORS="B3, jaeger,xray,nothing", **env) as (server, receiver):
        ids = [
            server.post("/models/m/predict", json={"inputs": [[1, 1]]}, headers=one).headers["x-request-id"]
            for one in unread + forms
        ]
        eventually(lambda: ids[-1] in receiver.text and len(receiver.spans) >= 5 * len(forms))
    children = [span for span in receiver.spans if span.parent_span_id.hex() == PARENT]
    assert [attributes(span)["modelpool.request_id"] for span in children] == ids[len(unread) :]


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon", '"pigeon" is ignored'),
        ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "many", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT must be"),
    ],
)
def test_a_wrong_variable_is_logged_and_stops_nothing(home, variable, value, said):
    with (
        http_collector() as (url, _),
        serving(home, env={"OTEL_EXPORTER_OTLP_ENDPOINT": url, variable: value}) as server,
    ):
        assert (server.outputs("m", [[1, 1]]), said in server.log) == ({"y": [[2, 2]]}, True)
