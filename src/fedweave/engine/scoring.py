"""A model's loss and right answers on one batch."""

from typing import Any

from torch import Tensor

from fedweave.engine.job import Loss

SCORE_COLUMNS = 3
"""The loss times the rows, the right answers, and the answers asked for."""


def score(output: Any, target: Tensor, loss: Loss) -> tuple[float, float, float]:
    """No answers are asked for where the targets are not class labels."""
    total = float(loss(output, target)) * len(target)
    if not isinstance(output, Tensor) or target.is_floating_point() or output.ndim != target.ndim + 1:
        return total, 0, 0
    axis = 1 if output.shape[2:] == target.shape[1:] else -1
    if output.shape[axis] < 2:
        return total, 0, 0
    best, guess = output.max(axis)
    # Negative labels are torch's way to leave a position out.
    return total, float(((guess == target) & ~best.isnan()).sum()), float((target >= 0).sum())
