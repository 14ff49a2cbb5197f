import pytest

from modelpool.service import Client
from support import models
from support.server import serving


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("releases")


@pytest.fixture(scope="module")
def server(home, tmp_path_factory):
    lone = models.save(models.scale(1), tmp_path_factory.mktemp("lone") / "lone.onnx")
    with serving(home, lone, "--max-push", "1MB", "--poll-interval", "0.1", "--access-log", "--trust-models") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client
