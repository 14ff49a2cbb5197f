"""gRPC against its peers, and what a key, a trial, spans and the payload log cost the callers."""

import json
import shutil
from dataclasses import replace
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import numpy as np

from benchmarks import BUILD, wire
from benchmarks.contenders import CONTENDERS
from benchmarks.direct import calls_a_second
from benchmarks.environments import environment, modelpool_packages
from benchmarks.loads import LOADS, engine_call, expected_outputs, model_path, varied, varied_inputs
from benchmarks.process import CORES, HOST
from benchmarks.race import Entrant, Race
from modelpool.service.transports.grpc.messages import message_class

OURS = partial(environment, "modelpool-platform", modelpool_packages(extras="[grpc,otel]"))
INFER = "/inference.GRPCInferenceService/ModelInfer"


def grpc_race(name: str) -> Race:
    load = LOADS[name]
    last, expected = [*expected_outputs(load.model).items()][-1]

    def messages(raw: bool) -> list[wire.Message]:
        return [message(raw, *one.popitem()) for one in map(dict, varied_inputs(load.model)[:8])]

    def message(raw: bool, input_name: str, array: np.ndarray) -> wire.Message:
        request = message_class("ModelInferRequest")(model_name="model", raw_input_contents=[array.tobytes()] * raw)
        tensor = request.inputs.add(name=input_name, datatype="FP32", shape=array.shape)
        if not raw:
            tensor.contents.fp32_contents.extend(array.ravel().tolist())
        return b"\0" + len(body := request.SerializeToString()).to_bytes(4, "big") + body, {}

    def read(reply: bytes) -> object:
        response = message_class("ModelInferResponse").FromString(reply[5:])
        at = [output.name for output in response.outputs].index(last)
        raw = response.raw_output_contents
        return np.frombuffer(raw[at], np.float32) if raw else list(response.outputs[at].contents.fp32_contents)

    command = f"{{bin}}/modelpool serve model={model_path(load.model)} --port {{port}} --grpc-port {{port2}}"
    servers = {"modelpool": Entrant(OURS, command, INFER, read)}
    for peer_name in ("MLServer", "KServe", "Triton"):
        peer = CONTENDERS[peer_name]
        # KServe has one gRPC process.
        setting = "1" if peer_name == "KServe" else peer.settings.split()[list(LOADS).index(name)]
        workers, batch = setting[0], str(max(2, load.connections // max(1, int(setting[0]))) if "b" in setting else 1)
        threads = 1 if load.model == "forest" else CORES // max(1, int(workers))
        env = {key: value.replace("{workers}", workers).replace("{batch}", batch) for key, value in peer.env.items()}
        env |= {"MODEL": str(model_path(load.model)), "WORKERS": workers, "BATCH": batch, "ORT_THREADS": str(threads)}
        programs, own = partial(environment, peer.environment, peer.packages), messages(peer_name != "MLServer")
        servers[peer_name] = Entrant(
            programs, peer.command, INFER, read, env | {"GRPC_PORT": "{port2}", "WIRE": "json"}, own
        )
    alone = partial(calls_a_second, partial(engine_call, load.model, 1)) if load.model == "resnet50" else None
    return Race(load.connections, messages(True), expected, servers, alone=alone)


@cache
def with_a_candidate(model: str, mode: str, share: float) -> Path:
    shutil.rmtree(home := BUILD / f"trials/{model}-{mode}-{share}", ignore_errors=True)
    for place in ("1", "candidates/2"):
        (home / place).mkdir(parents=True)
        shutil.copy(model_path(model), home / place / "model.onnx")
    (home / "model.toml").write_text(f'trial = {{ version = 2, mode = "{mode}", share = {share} }}')
    return home


class _Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")


@cache
def collector() -> int:
    """The port of one that drops its spans. With none, the exporter would wait, and encode only a few of them."""
    Thread(target=(server := HTTPServer((HOST, 0), _Collector)).serve_forever, daemon=True).start()
    return server.server_port


def cost_race(model: str, connections: int) -> Race:
    name, expected = next(iter(expected_outputs(model).items()))

    def entrant(arguments: str, **env: str) -> Entrant:
        command = f"{{bin}}/modelpool serve --port {{port}} {arguments}"
        return Entrant(OURS, command, "/predict", lambda reply: json.loads(reply)["outputs"][name], env)

    servers = {
        "the model alone": entrant(str(model_path(model))),
        "a shadow at 100%": entrant(str(with_a_candidate(model, "shadow", 1))),
    }
    if model == "forest":
        otel = {"OTEL_SDK_DISABLED": "false", "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{collector()}"}
        otel |= {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
        logged, canary = "--payload-log log --payload-sample 0.01", with_a_candidate(model, "canary", 0.05)
        keyed = partial(replace, messages=varied(model, wire.with_key))
        servers["a key and a 5% canary"] = keyed(entrant(str(canary), MODELPOOL_API_KEY=wire.KEY))
        servers["those, with spans and the payload log at 1%"] = keyed(
            entrant(f"{canary} {logged}", MODELPOOL_API_KEY=wire.KEY, **otel)
        )
    return Race(connections, varied(model, wire.native), expected, servers)


RACES = {
    "W1-grpc": partial(grpc_race, "W1"),
    "W5-grpc": partial(grpc_race, "W5"),
    "W1-observed": partial(cost_race, "forest", 32),
    "W3-shadow": partial(cost_race, "minilm", 8),
    "W3-shadow-half": partial(cost_race, "minilm", 1),
}
