import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
pytest.register_assert_rewrite("support")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-model", action="store_true", help="also try the hub models that are slow to export")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["MODELPOOL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from support.models import fill_zoo

    return fill_zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def server_flags():
    return ()


@pytest.fixture(scope="session")
def server(zoo, server_flags):
    from support.server import serving

    with serving(zoo, "--max-body", "2MB", *server_flags) as server:
        yield server
