import pytest


@pytest.fixture(scope="session")
def server_flags():
    return "--grpc-port", 0
