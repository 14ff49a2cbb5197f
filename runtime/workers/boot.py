"""Starts the fork server in a version's own environment, where modelpool is not installed."""

import runpy
import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    # Bare packages, since `modelpool.runtime` itself imports more than the standard library and numpy.
    for name, folders in {"modelpool": [], "modelpool.runtime": [str(Path(__file__).parents[1])]}.items():
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = folders
    runpy.run_module("modelpool.runtime.workers.fork_server", run_name="__main__")
