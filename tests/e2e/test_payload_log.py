"""The payload log, and replaying it."""

import json
import resource

import psutil
import pytest

from support import models
from support.server import eventually, run_cli, serving


def lines_in(folder):
    return [json.loads(line) for file in sorted(folder.iterdir()) for line in file.read_text().splitlines()]


@pytest.mark.slow
def test_requests_are_logged_privately_and_can_be_replayed(tmp_path):
    for place, factor in (("1", 2), ("candidates/2", 3)):
        models.save(models.scale(factor), tmp_path / "m" / place / "model.onnx")
    with serving(tmp_path / "m", "--payload-log", log := tmp_path / "log") as server:
        server.at_once("m", [[[number, 0]] for number in range(10)])
        server.at_once("m", [[[number, 0]] for number in range(10)])  # which are answered as one
        request_id = server.predict("m", [[0.5, "NaN"]]).headers["x-request-id"]
        server.predict("m", [[1]])
        eventually(lambda: server.metric("modelpool_payload_log_lines_total", outcome="written") == 21)
        *numbered, last = lines_in(log)
        assert sorted((one["inputs"]["x"], one["outputs"]["y"]) for one in numbered) == sorted(
            [([[n, 0]], [[2 * n, 0]]) for n in range(10)] * 2
        )
        assert (last["request_id"], last["model"], last["version"], last["outputs"]) == (
            request_id,
            "m",
            "1",
            {"y": [[1, "NaN"]]},
        )
        (file,) = log.iterdir()
        assert (file.stat().st_mode & 0o777, log.stat().st_mode & 0o777) == (0o600, 0o700)
        (kept := tmp_path / "kept.jsonl").write_bytes(file.read_bytes())
        same, changed = (
            run_cli("predict", "m", kept, "--version", version, "--url", server.url).stdout for version in (1, 2)
        )
        assert (
            "21 requests were compared: 0 differed" in same,
            "21 requests were compared: 19 differed" in changed,
        ) == (True, True)
        eventually(lambda: len(lines_in(log)) == 63)
        for _ in range(30):
            server.at_once("m", [[[1, 2]]] * 10)
        eventually(lambda: len(lines_in(log)) == 363)
        growing = run_cli("predict", "m", file, "--url", server.url).stdout
        assert "363 requests were compared" in growing


def test_the_log_keeps_within_its_size_and_drops_what_the_disk_refuses(tmp_path):
    model, log = models.save(models.scale(2), tmp_path / "m.onnx"), tmp_path / "log"
    with serving(model, "--payload-log", log, "--payload-log-size", "16kB") as server:

        def send(count, total):
            assert all(server.predict("m", [[number, 0]]).is_success for number in range(count))
            eventually(lambda: server.metric("modelpool_payload_log_lines_total") == total)

        send(300, 300)
        assert 12_000 < sum(file.stat().st_size for file in log.iterdir()) <= 16_000
        assert lines_in(log)[-1]["inputs"]["x"] == [[299, 0]]
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_FSIZE, (500, 500))
        send(30, 330)
        assert server.metric("modelpool_payload_log_lines_total", outcome="dropped") > 15
        assert lines_in(log)
