"""How much memory the product takes and gives back: `python -m benchmarks.memory`."""

import subprocess

from benchmarks.environments import environment, modelpool_packages
from benchmarks.loads import model_path

CLONES = """
import sys, numpy, psutil
from modelpool.runtime import load
program = load(sys.argv[1])
clones = [program.predictor() for _ in range(int(sys.argv[2]))]
for clone in clones:
    clone(numpy.ones((1, 3, 224, 224), "float32"))
print(psutil.Process().memory_full_info().pss / 1e6)
"""


def clones_share_weights() -> None:
    python = environment("modelpool", modelpool_packages()) / "python"
    one, eight = (float(subprocess.check_output([python, "-c", CLONES, model_path("resnet50"), n])) for n in "18")
    print(f"ResNet-50, each clone run once: {one:.0f} MB with 1, {eight:.0f} MB with 8 ({eight / one:.2f} times)")


if __name__ == "__main__":
    clones_share_weights()
