"""One virtual environment for each server, so that none shares a memory page or a dependency with another."""

import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks import BUILD, ROOT

UV = [sys.executable, "-m", "uv", "--quiet"]


@cache
def environment(name: str, packages: str) -> Path:
    """The environment's bin folder. It is rebuilt when its packages change."""
    folder = BUILD / "venvs" / name
    stamp, wanted = folder / "packages.txt", packages
    if "--editable" in packages:
        wanted += (ROOT / "pyproject.toml").read_text()
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"installing {name}", file=sys.stderr)
        subprocess.run([*UV, "venv", "--clear", "--seed", "--python", sys.executable, folder], check=True)
        if packages.startswith("torch=="):  # pip's own settings may lead to a build without CUDA's gigabytes
            subprocess.run([folder / "bin/pip", "install", "--quiet", packages.split()[0]], check=True)
        install = [*UV, "pip", "install", "--compile-bytecode", "--link-mode=copy", "--python", folder]
        subprocess.run([*install, *shlex.split(packages)], check=True, cwd=ROOT)
        stamp.write_text(wanted)
    return folder / "bin"


def modelpool_packages(revision: str | None = None, extras: str = "") -> str:
    """The working tree, or a commit of it."""
    if revision is None:
        return f"--constraint constraints.txt --editable .{extras}"
    commit = subprocess.check_output(["git", "rev-parse", revision], cwd=ROOT, text=True).strip()
    return f"--constraint constraints.txt git+{ROOT.as_uri()}@{commit}"
