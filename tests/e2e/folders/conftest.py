import itertools

import pytest

from support.editions import QUICK
from support.server import serving

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--trust-models", *QUICK) as server:
        yield server


@pytest.fixture
def place(folder):
    """The folder for this test's own model."""
    return folder / f"m{next(NUMBERS)}"
