"""How far one version's answers are from another's. It keeps figures and request ids, and no values."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelpool.runtime.core.sameness import is_records, same
from modelpool.runtime.core.specs import Array, Values

_WORST_KEPT = 10


@dataclass
class Difference:
    """Of one output, in one request or summed over many."""

    differed: int = 0
    largest: float = 0
    total: float = 0
    numbers: int = 0
    labels: int = 0
    labels_changed: int = 0
    vectors: int = 0
    least_cosine: float = 1
    total_cosine: float = 0

    def add(self, other: "Difference") -> None:
        ends = max(self.largest, other.largest), min(self.least_cosine, other.least_cosine)
        vars(self).update({name: value + vars(other)[name] for name, value in vars(self).items()})
        self.largest, self.least_cosine = ends

    def report(self) -> dict[str, Any]:
        return {
            "differed": self.differed,
            "largest_difference": self.largest if self.numbers else None,
            "mean_difference": self.total / self.numbers if self.numbers else None,
            "labels": self.labels or None,
            "labels_changed": self.labels_changed if self.labels else None,
            "least_cosine": self.least_cosine if self.vectors else None,
            "mean_cosine": self.total_cosine / self.vectors if self.vectors else None,
        }


class Comparison:
    def __init__(self) -> None:
        self.compared = self.differed = 0
        self._outputs: dict[str, Difference] = {}
        self._worst: list[tuple[float, str]] = []

    def add(self, request_id: str, differences: Mapping[str, Difference]) -> None:
        self.compared += 1
        for name, difference in differences.items():
            self._outputs.setdefault(name, Difference()).add(difference)
        if changed := [one for one in differences.values() if one.differed]:
            self.differed += 1
            keep = heapq.heappush if len(self._worst) < _WORST_KEPT else heapq.heappushpop
            keep(
                self._worst,
                (max(one.largest for one in changed) or sum(one.labels_changed for one in changed), request_id),
            )

    def report(self) -> dict[str, Any]:
        outputs = {name: difference.report() for name, difference in self._outputs.items()}
        worst = [request_id for _, request_id in sorted(self._worst, reverse=True)]
        return {"compared": self.compared, "differed": self.differed, "outputs": outputs, "worst": worst}


def differences(old: Values, new: Values) -> dict[str, Difference]:
    """An output that is gone, or has another shape, differs. One that only the new version gives is passed over."""
    return {name: _difference(name, _as_array(value), _as_array(new.get(name))) for name, value in old.items()}


def _as_array(value: Any) -> Any:
    if is_records(value) and value:
        rows = [[*row.values()] for row in value]
        if all(row.keys() == value[0].keys() for row in value) and all(
            type(one) is float for row in rows for one in row
        ):
            return np.array(rows, np.float32)
    return value


def _difference(name: str, old: Any, new: Any) -> Difference:
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray)):
        return Difference(differed=int(not _equal(old, new)))
    if old.shape != new.shape or old.dtype.hasobject != new.dtype.hasobject:
        return Difference(differed=1)
    if old.dtype.kind not in "fV" and new.dtype.kind not in "fV":
        changed = int(np.count_nonzero(old != new))
        return Difference(differed=int(changed > 0), labels=old.size, labels_changed=changed)
    ours, theirs = old.astype(np.float64), new.astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = np.abs(ours - theirs)
        gaps = gaps[np.isfinite(gaps)]  # a NaN on one side counts as differing, but has no size
        narrower = min(old, new, key=lambda array: (array.dtype.kind not in "fV", array.dtype.itemsize)).dtype
        found = Difference(
            int(not same(old.astype(narrower), new.astype(narrower))),
            gaps.max(initial=0).item(),
            gaps.sum().item(),
            gaps.size,
        )
        if old.ndim == 2 and old.shape[1] > 1 and old.size:
            _compare_rows(found, name, ours, theirs)
    return found


def _compare_rows(found: Difference, name: str, old: Array, new: Array) -> None:
    """Rows of numbers may be scores for classes, or embeddings. Only a task's name says which."""
    if "embedding" not in name.lower():
        found.labels, found.labels_changed = len(old), int(np.count_nonzero(old.argmax(1) != new.argmax(1)))
    cosines = (old * new).sum(1) / (np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1))
    cosines = cosines[np.isfinite(cosines)]
    found.vectors, found.least_cosine, found.total_cosine = (
        len(cosines),
        cosines.min(initial=1).item(),
        cosines.sum().item(),
    )


def _equal(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) or isinstance(new, np.ndarray):
        return same(old, new)
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_equal(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_equal, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return same(np.array([old], np.float32), np.array([new], np.float32))
    return bool(old == new)
