"""How much memory the product takes and gives back: `python -m benchmarks.memory`."""

import subprocess
import time

from benchmarks import wire
from benchmarks.environments import environment, modelpool_packages
from benchmarks.loads import model_path, tokens
from benchmarks.process import modelpool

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


def shrink(when_idle: bool) -> None:
    with modelpool(model_path("minilm"), "--idle-shrink", 2 if when_idle else 0) as server:
        before = server.pss_mb()
        server.answer("/predict", wire.native(tokens(64, 256)))
        peak, reported = server.pss_mb(), "once idle"
        if when_idle:
            time.sleep(3.5)
        else:
            reported = f"reported as {server.json('/shrink', (b'', {}))['released_bytes'] / 1e6:.0f} MB"
        after = server.pss_mb()
    print(
        f"MiniLM, 64 x 256 tokens: {before:.0f} MB, then {peak:.0f}, then {after:.0f}:",
        f"{(peak - after) / (peak - before):.1%} of the rise came back, {peak - after:.0f} MB, {reported}",
    )


if __name__ == "__main__":
    clones_share_weights()
    shrink(when_idle=False)
    shrink(when_idle=True)
