"""Which layers to keep in float, when int8 in all of them is too inexact."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from modelpool.runtime.core.accuracy import noise
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.onnx.sessions import open_apart
from modelpool.runtime.tools.tuning.calibration import Calibration

_SHARES_IN_FLOAT = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)


def most_harmful_first(
    calibration: Calibration, layers: Iterable[str], samples: Sequence[Values], exact: Sequence[Values]
) -> list[str]:
    """By the noise in the model's outputs when only that layer is in int8."""
    harm, names = {}, [name for name, value in exact[0].items() if hasattr(value, "dtype")]
    for layer in layers:
        session = open_apart(calibration.quantised([layer]), Path())
        answers = (dict(zip(names, session.run(names, sample), strict=True)) for sample in samples)
        harm[layer] = sum(map(noise, answers, exact))
    return sorted(harm, key=harm.__getitem__, reverse=True)


def counts_to_try(layers: int) -> list[int]:
    return sorted({round(share * layers) for share in _SHARES_IN_FLOAT} - {0, layers})
