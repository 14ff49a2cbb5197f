import math
import tomllib

import numpy as np
import pytest

from modelpool.runtime.core.accuracy import relative_error
from modelpool.runtime.library.tuned import identity
from modelpool.runtime.sources.manifest import read_lone_file
from support import models
from support.server import run_cli, serving

ROWS = np.random.default_rng(0).standard_normal((16, 64), np.float32)


@pytest.fixture
def path(tmp_path):
    return models.save(models.dense(), tmp_path / "dense.onnx")


def tune(path, *flags):
    return run_cli("tune", path, "--seconds", 0.02, "--cpus", 2, *flags)


def test_it_keeps_the_users_lines_and_the_server_uses_its_choice(path):
    own = "# mine, café\r\nMax-Queue = 7  # few\r\nthreads = 1\r\n"
    (settings := path.with_suffix(".toml")).write_text(own + "[tuned]\r\nmodel='a'\r\ncpu='b'\r\ncpus=1", "utf-8-sig")
    result = tune(path)
    assert "chosen" in result.stdout, result.stderr
    assert "int8" not in result.stdout
    text = settings.read_bytes().decode()
    tuned = tomllib.loads(text)["tuned"]
    assert (text.startswith(own), text.count("\n"), tuned["precision"], "threads" in tuned) == (
        True,
        4,
        "float32",
        False,
    )
    with serving(path, "--cpus", 2) as server:
        meta = server.meta("dense")
        assert (meta["load"]["tuning"], meta["pool"]["clones"]) == ("in use", tuned["clones"])


def test_lower_precision_needs_samples_and_must_be_within_the_tolerance(path):
    assert "example" in tune(path, "--tolerance", 0.1).stderr
    np.savez(path.with_suffix(".example.npz"), x=ROWS[:4])
    assert "at least 8 samples" in tune(path, "--tolerance", 0.1, "--dry-run").stdout
    np.savez(path.with_suffix(".example.npz"), x=ROWS)
    path.with_suffix(".int8").write_text("my own")
    assert "didn't write it" in tune(path, "--tolerance", 0.1).stderr
    path.with_suffix(".int8").unlink()
    (row,) = (line for line in tune(path, "--tolerance", 1e-6).stdout.splitlines() if "layers in float" in line)
    assert "over the tolerance" in row
    assert tomllib.loads(path.with_suffix(".toml").read_text())["tuned"]["precision"] == "float32"
    assert not path.with_suffix(".int8").exists()


def test_a_latency_limit_that_nothing_meets_writes_nothing(path):
    result = tune(path, "--max-latency", 0.001)
    assert (result.returncode, "within 0.001 ms" in result.stderr) == (1, True)
    assert not path.with_suffix(".toml").exists()


def test_another_model_or_cpu_gets_the_exact_defaults(tmp_path):
    changes = {"same": {}, "retrained": {"model": "other"}, "moved": {"cpu": "other"}, "resized": {"cpus": 3}}
    for name, change in changes.items():
        path = models.save(models.dense(), tmp_path / f"{name}.onnx")
        lines = [
            f"tuned.{key} = {value!r}"
            for key, value in (identity(read_lone_file(path), 2) | {"precision": "int8"} | change).items()
        ]
        path.with_suffix(".toml").write_text("\n".join(lines))
    exact = models.direct(models.dense(), {"x": ROWS})["y"]
    with serving(tmp_path, "--cpus", 2) as server:
        for name, change in changes.items():
            assert np.array_equal(np.float32(server.outputs(name, ROWS.tolist())["y"]), exact) == bool(change)
            assert server.meta(name)["load"]["tuning"].startswith("not used" if change else "in use")
        assert '"retrained" runs without its `tuned` line, since it was tuned for another model' in server.log


@pytest.mark.parametrize(
    ("got", "exact", "error"),
    [
        (np.float32([1, -9]), np.float32([1, -10]), 0.1),
        (np.float32([np.nan, 1]), np.float32([1, 1]), math.inf),
        (np.float32([np.nan, 0]), np.float32([np.nan, 0]), 0),
        (np.int64([101]), np.int64([100]), math.inf),
        ([{"a": 0.25, "b": 0.5}], [{"a": 0.5, "b": 0.5}], 0.5),
    ],
)
def test_the_error(got, exact, error):
    assert relative_error([{"y": got}], [{"y": exact}]) == error
