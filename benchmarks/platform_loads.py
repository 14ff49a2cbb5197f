"""gRPC against its peers, and what a shadow, spans and the payload log cost the callers."""

import json
import shutil
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import BUILD, wire
from benchmarks.contenders import CONTENDERS
from benchmarks.direct import calls_a_second
from benchmarks.environments import environment, modelpool_packages
from benchmarks.loads import LOADS, engine_call, expected_outputs, inputs_for, model_path
from benchmarks.process import CORES, free_port
from benchmarks.race import Entrant, Race
from modelpool.service.transports.grpc.messages import message_class

OURS = partial(environment, "modelpool-platform", modelpool_packages(extras="[grpc,otel]"))
INFER = "/inference.GRPCInferenceService/ModelInfer"


def grpc_race(name: str) -> Race:
    load = LOADS[name]
    ((input_name, array),), (last, expected) = (
        inputs_for(load.model).items(),
        [*expected_outputs(load.model).items()][-1],
    )

    def message(raw: bool) -> wire.Message:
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
        programs, messages = partial(environment, peer.environment, peer.packages), [message(peer_name != "MLServer")]
        servers[peer_name] = Entrant(
            programs, peer.command, INFER, read, env | {"GRPC_PORT": "{port2}", "WIRE": "json"}, messages
        )
    alone = partial(calls_a_second, partial(engine_call, load.model, 1)) if load.model == "resnet50" else None
    return Race(load.connections, [message(True)], expected, servers, alone=alone)


@cache
def with_a_candidate(model: str, share: int) -> Path:
    shutil.rmtree(home := BUILD / f"shadow/{model}-{share}", ignore_errors=True)
    for place in ("1", "candidates/2"):
        (home / place).mkdir(parents=True)
        shutil.copy(model_path(model), home / place / "model.onnx")
    (home / "model.toml").write_text(f'trial = {{ version = 2, mode = "shadow", share = {share} }}')
    return home


def cost_race(model: str, connections: int) -> Race:
    name, expected = next(iter(expected_outputs(model).items()))

    def entrant(arguments: str, **env: str) -> Entrant:
        command = f"{{bin}}/modelpool serve --port {{port}} {arguments}"
        return Entrant(OURS, command, "/predict", lambda reply: json.loads(reply)["outputs"][name], env)

    servers = {
        "no trial": entrant(str(with_a_candidate(model, 0))),
        "a shadow at 100%": entrant(str(with_a_candidate(model, 1))),
    }
    if model == "forest":
        otel = {"OTEL_SDK_DISABLED": "false", "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
        otel |= {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
        servers["spans and the payload log at 1%"] = entrant(
            f"{with_a_candidate(model, 0)} --payload-log log --payload-sample 0.01", **otel
        )
    return Race(connections, [wire.native(inputs_for(model))], expected, servers)


RACES = {
    "W1-grpc": partial(grpc_race, "W1"),
    "W5-grpc": partial(grpc_race, "W5"),
    "W1-observed": partial(cost_race, "forest", 32),
    "W3-shadow": partial(cost_race, "minilm", 8),
    "W3-shadow-half": partial(cost_race, "minilm", 1),
}
