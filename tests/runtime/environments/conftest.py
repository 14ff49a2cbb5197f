import os
import subprocess
import sys

import pytest

# One download for all the tests' environments.
os.environ.setdefault(
    "UV_CACHE_DIR", subprocess.check_output([sys.executable, "-m", "uv", "cache", "dir"], text=True).strip()
)


@pytest.fixture
def private_index(tmp_path):
    from support.wheels import index, wheel

    for version in ("1.0", "2.0"):
        wheel(tmp_path / "index/rates", "rates", version)
    with index(tmp_path / "index", "hunter2secret") as server:
        yield server
