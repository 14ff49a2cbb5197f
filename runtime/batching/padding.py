"""Joins token rows of unequal length, where a mask makes that exact."""

from collections.abc import Mapping, Sequence

import numpy as np

from modelpool.runtime.batching.batcher import Batcher, check_same
from modelpool.runtime.batching.collator import Collator, MixedRowsError
from modelpool.runtime.core.errors import InvalidInputError, TooLargeError
from modelpool.runtime.core.job import Job
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.library.program import Program

_MASK = "attention_mask"
_BY_TOKEN = ("start_logits", "end_logits")
_NARROWEST_GROUP = 8


class Pad(Collator):
    """For jobs of one row, whose inputs are all [1, tokens], and whose masks are all ones."""

    def __init__(self, method: MethodSpec, fills: Mapping[str, int]) -> None:
        super().__init__(method)
        self._fills = fills

    def measure(self, job: Job, batchable: bool) -> None:
        """Rows share a run only with those of nearly their length, since padding costs as much as tokens do."""
        super().measure(job, False)
        if batchable:
            tokens = job.inputs[_MASK].shape[1]
            width = max(_NARROWEST_GROUP, 1 << max(0, tokens.bit_length() - 4))
            job.key = ("padded", job.outputs, -(-tokens // width) * width)

    def join(self, requests: Sequence[Values]) -> Values:
        shape, joined = (len(requests), max(request[_MASK].shape[1] for request in requests)), {}
        for name, fill in self._fills.items():
            joined[name] = array = np.full(shape, fill, requests[0][name].dtype)
            for row, request in zip(array, requests, strict=True):
                row[: request[name].shape[1]] = request[name][0]
        return joined

    def split(self, values: Values, rows: Sequence[int], joined: Values) -> list[Values]:
        """Each row without its padding. An output with three axes has one for the tokens."""
        cut = [name for name, value in values.items() if values is joined or value.ndim == 3 or name in _BY_TOKEN]
        parts = zip(super().split(values, rows, joined), joined[_MASK].sum(1), strict=True)
        return [part | {name: part[name][:, :tokens] for name in cut} for part, tokens in parts]


def prove_padding(
    program: Program, stacking: Batcher, fills: Mapping[str, int], rows: Sequence[Values], outputs: Sequence[str]
) -> Batcher:
    """Rows must already be known to stay apart. This adds that padding changes none of them."""
    pad, method = Pad(stacking.collator.method, fills), stacking.collator.method.name
    if not stacking.enabled:
        return Batcher(pad, False, stacking.reason)
    if program.precision == "int8":
        return Batcher(pad, False, "padding changes the last bits of a sum, which int8 may round to a whole step")
    try:
        with program.predictor() as predictor:
            alone = [predictor.run_validated(method, row, outputs) for row in rows]
            together = predictor.run_validated(method, joined := pad.join(rows), outputs)
        check_same(pad.split(together, [1] * len(rows), joined), alone)
    except (MixedRowsError, InvalidInputError, TooLargeError) as error:
        return Batcher(pad, False, f"with padding, {error}")
    return Batcher(pad, True, "padded texts gave the same answers as they do alone")
