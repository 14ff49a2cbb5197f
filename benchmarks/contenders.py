"""The servers under test, each at the settings that served it best for each load.

`command` and the values of `env` are templates over {bin}, {servers}, {model}, {port}, {port2}, {workers} and {batch}.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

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

CONTENDERS = {
    "modelpool": modelpool(),
    "FastAPI": Contender(
        "fastapi", FASTAPI, f"{UVICORN} plain_app:app", NAMED, ("/npy/pixel_values", wire.npy), "2i 1i 2 2 2"
    ),
    "empty-app": Contender("fastapi", FASTAPI, f"{UVICORN} empty_app:app", NAMED, NAMED, "1 1 - - -", runs_model=False),
}
