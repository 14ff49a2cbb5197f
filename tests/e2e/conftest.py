import pytest

from support import models
from support.server import serving


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder with a model of every trait."""
    folder = tmp_path_factory.mktemp("zoo")
    named = {
        **{dtype: models.identity(dtype) for dtype in models.ELEMENT_TYPES},
        **{name: getattr(models, name)() for name in ("forest", "iris", "lookup", "slow", "dense", "two_inputs")},
        "log": models.unary("Log"),
        "mixer": models.unary("Softmax", "<axis = 0>"),
        "scalar": models.identity(shape=""),
        "café au lait": models.scale(2),
        "frame": models.build(
            "(float[N, 1] age, string[N, 1] town) => (float[N, 1] a, string[N, 1] t) {a = Neg(age) t = Identity(town)}"
        ),
    }
    for name, model in named.items():
        models.save(model, folder / f"{name}.onnx")
    return folder


@pytest.fixture(scope="session")
def server(zoo):
    with serving(zoo, "--max-body", "2MB") as server:
        yield server
