"""Other people's checkers, run on a live server."""

import subprocess
import sys
from pathlib import Path

from support import models
from support.server import serving


def test_promtool_accepts_the_metrics(tmp_path):
    models.save(models.scale(2), tmp_path / 'a "quoted" \\ name.onnx')
    (tmp_path / "broken.onnx").touch()
    with serving(tmp_path, "--memory-budget", "1GB") as server:
        server.outputs('a "quoted" \\ name', [[1, 2]])
        subprocess.run(["promtool", "check", "metrics"], input=server.get("/metrics").content, check=True)


def test_schemathesis_finds_no_500(tmp_path):
    # Most requests name the real model, and none unloads it, or nearly all would stop at a 404 or a 503.
    # A tiny `timeout` rightly gets 504.
    (tmp_path / "schemathesis.toml").write_text("""
        parameters."path.name" = "digits"
        checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "503", "504"]
    """)
    schemathesis = [Path(sys.executable).with_name("schemathesis"), "run", "--checks", "not_a_server_error"]
    options = ["--seed", "1", "--max-examples", "40", "--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    options += ["--header", "Authorization: Bearer admin"]
    with serving("--access-log", "--admin-key", "admin") as server:
        for chosen in ("--exclude-path-regex", "--include-path-regex"):
            command = [*schemathesis, f"{server.url}/openapi.json", *options, chosen, "/unload$"]
            result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout[-4000:]
        assert "POST /models/digits/predict 400" in server.log
        assert "Traceback" not in server.log
