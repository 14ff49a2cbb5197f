import os
from pathlib import Path

import pytest

from support.server import serving

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1", OMP_NUM_THREADS="1")


@pytest.fixture(scope="module")
def running_shelf(tmp_path_factory):
    from support.shelf import Shelf  # MLflow reads the variables above as it is imported

    (home := tmp_path_factory.mktemp("shelf") / "models").mkdir()
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]))  # for own_code
    with serving(home, "--trust-models", "--clones", "1", "--poll-interval", "0.1", env={"PYTHONPATH": path}) as server:
        yield Shelf(home, server)


@pytest.fixture
def shelf(running_shelf):
    yield running_shelf
    running_shelf.clear()
