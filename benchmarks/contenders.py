"""The servers under test, each at the settings that served it best for each load.

`command` and the values of `env` are templates over {bin}, {servers}, {model}, {port}, {port2}, {workers} and {batch}.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks import wire
from benchmarks.environments import modelpool_packages

Route = tuple[str, Callable[[wire.Tensors], wire.Message]]


@dataclass(frozen=True)
class Contender:
    environment: str
    packages: str
    command: str
    json: Route
    binary: Route
    settings: str = "1 1 1 1 1"
    """For W1 to W5: the number of workers, then `b` to batch, or `i` to run the model on the event loop."""
    env: dict[str, str] = field(default_factory=dict)
    runs_model: bool = True


def modelpool(revision: str | None = None) -> Contender:
    command = "{bin}/modelpool serve model={model} --port {port}"
    name = "modelpool" if revision is None else "modelpool-earlier"
    return Contender(name, modelpool_packages(revision), command, ("/predict", wire.native), ("/predict", wire.npy))


ENGINE = "onnxruntime==1.32.0"
FASTAPI = f"fastapi==0.168.4 uvicorn[standard]==0.58.0 {ENGINE}"
LISTEN = "--host 127.0.0.1 --port {port}"
UVICORN = f"{{bin}}/uvicorn {LISTEN} --workers {{workers}} --no-access-log --log-level warning"
NAMED = ("/predict", wire.named)

INFER = "/v2/models/model/infer"
V2, V2_BINARY = (INFER, wire.v2), (INFER, wire.v2_binary)
MLSERVER = {
    "HOST": "127.0.0.1",
    "HTTP_PORT": "{port}",
    "GRPC_PORT": "{port2}",
    "METRICS_ENDPOINT": "",
    "DEBUG": "false",
    "GZIP_ENABLED": "false",
    "PARALLEL_WORKERS": "{workers}",
    "MODEL_NAME": "model",
    "MODEL_IMPLEMENTATION": "mlserver_app.Runtime",
    "MODEL_MAX_BATCH_SIZE": "{batch}",
    "MODEL_MAX_BATCH_TIME": "0.001",
}

PEERS = {
    "mosec": Contender(
        "mosec",
        f"mosec==0.9.8 orjson msgpack {ENGINE}",
        "{bin}/python -m mosec_app --address 127.0.0.1 --port {port} --log-level error --timeout 30000",
        ("/inference", wire.named),
        ("/inference", wire.packed),
        "2b 1 2b 2 2",
    ),
    "FastAPI": Contender(
        "fastapi", FASTAPI, f"{UVICORN} plain_app:app", NAMED, ("/npy/pixel_values", wire.npy), "2i 1i 2 2 2"
    ),
    "MLServer": Contender(
        "mlserver",
        f"mlserver==1.7.1 uvloop==0.21.0 httptools {ENGINE}",  # its workers crash with a newer uvloop
        "{bin}/mlserver start .",
        V2,
        (INFER, wire.v2_base64),
        "0 0 2b 2 2",
        {f"MLSERVER_{name}": value for name, value in MLSERVER.items()},
    ),
    "Triton": Contender(
        "pytriton", f"nvidia-pytriton==0.7.0 {ENGINE}", "{bin}/python -m pytriton_app", V2, V2_BINARY, "1b 1 2b 2b 2b"
    ),
    "BentoML": Contender(
        "bentoml",
        f"bentoml==1.4.40 uvloop httptools {ENGINE}",
        f"{{bin}}/bentoml serve bentoml_app:Service {LISTEN} --working-dir {{servers}} --do-not-track --quiet",
        ("/predict", wire.named_list),
        ("/npy", wire.multipart),
        "2b 1 2 2 2",
    ),
    "LitServe": Contender(
        "litserve",
        f"litserve==0.2.19 orjson python-multipart {ENGINE}",
        "{bin}/python -m litserve_app",
        NAMED,
        ("/predict", wire.multipart),
        "2b 1 1b 2 2",
    ),
    "KServe": Contender("kserve", f"kserve==0.21.0 {ENGINE}", "{bin}/python -m kserve_app", V2, V2_BINARY, "2 1 2 2 2"),
}
CONTENDERS = {
    "modelpool": modelpool(),
    "modelpool-v2": replace(modelpool(), json=V2, binary=V2_BINARY, settings="1 - - - 1"),
    "modelpool-v1": replace(modelpool(), json=("/v1/models/model:predict", wire.instances), settings="1 - - - -"),
    "modelpool-invocations": replace(modelpool(), json=("/invocations", wire.instances), settings="1 - - - -"),
    **PEERS,
    "empty-app": Contender("fastapi", FASTAPI, f"{UVICORN} empty_app:app", NAMED, NAMED, "1 1 - - -", runs_model=False),
}
