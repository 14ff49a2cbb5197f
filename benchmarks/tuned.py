"""A copy of a benchmark model, as `modelpool tune --tolerance` leaves it."""

import shutil
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import BUILD
from benchmarks.loads import inputs_for, model_path


@cache
def tuned_copy(programs: Path, model: str, tolerance: float) -> tuple[Path, str]:
    """The file, and what was chosen for it."""
    shutil.rmtree(folder := BUILD / "tuned", ignore_errors=True)
    folder.mkdir()
    path = Path(shutil.copy(model_path(model), folder))
    np.savez(path.with_suffix(".example.npz"), **inputs_for(model))
    subprocess.run([programs / "modelpool", "tune", path, "--tolerance", str(tolerance)], check=True, stdout=sys.stderr)
    chosen = tomllib.loads(path.with_suffix(".toml").read_text())["tuned"]
    return path, f"{chosen['engine']}, {chosen['precision']}, error {chosen['error']:.1e}"
