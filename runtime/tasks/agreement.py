"""How far two models' answers differ, in their task's own terms."""

import numpy as np

from modelpool.runtime.core.accuracy import relative_error
from modelpool.runtime.core.specs import Values
from modelpool.runtime.tasks.task import Task


def is_judged_by_labels(task: Task | None) -> bool:
    return task is not None and not task.back.needs_context and task.method.outputs[0].dtype == "string"


def disagreement(task: Task | None, got: list[Values], exact: list[Values]) -> tuple[float, str | None]:
    """The error to compare with the tolerance, and a description of the agreement, such as "cosine 0.9998"."""
    if task is None or task.back.needs_context:
        return relative_error(got, exact), None
    first = task.method.output_names[0]
    ours, theirs = (np.concatenate([task.back([one], None, {})[first] for one in answers]) for answers in (got, exact))
    if ours.dtype.hasobject:
        return float(np.mean(ours != theirs)), f"{np.sum(ours != theirs)} of {ours.size} labels changed"
    if first != "embedding":
        return relative_error(ours, theirs), None
    ours, theirs = (one.astype(np.float64) / np.linalg.norm(one, axis=1, keepdims=True) for one in (ours, theirs))
    least = float(np.nan_to_num((ours * theirs).sum(1), nan=-1).min())
    return max(0, round(1 - least, 6)), f"cosine {least:.4f}"
