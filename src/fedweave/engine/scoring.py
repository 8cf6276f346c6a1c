"""A model's loss and right answers on a test client, for any loss."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedweave.core.errors import TrainingError
from fedweave.engine.job import Job, Loss

SCORE_COLUMNS = 3
"""The loss times the rows, the right answers, and the answers asked for."""

_BATCH = 128
_THRESHOLDS = {
    nn.BCEWithLogitsLoss: 0,
    F.binary_cross_entropy_with_logits: 0,
    nn.BCELoss: 0.5,
    F.binary_cross_entropy: 0.5,
}


class Scores(NamedTuple):
    clients: np.ndarray
    """A row of `SCORE_COLUMNS` for each client."""
    classes: np.ndarray
    """For each of the job's classes, the right answers and the rows, over all these clients."""

    @classmethod
    def zeros(cls, clients: int, job: Job) -> Self:
        return cls(np.zeros((clients, SCORE_COLUMNS)), np.zeros((job.classes, 2), np.int64))


Predict = Callable[[int, np.ndarray], tuple[Any, Tensor]]
"""Gives the output and the targets for some of a client's rows."""


@torch.no_grad()
def score_clients(job: Job, clients: Sequence[int], predict: Predict) -> Scores:
    scores = Scores.zeros(len(clients), job)
    for client, row in zip(clients, scores.clients, strict=True):
        _score_client(job, client, predict, row, scores.classes)
    return scores


def _score_client(job: Job, client: int, predict: Predict, scores: np.ndarray, tally: np.ndarray) -> None:
    assert job.test
    size, counted = int(job.test.sizes[client]), 0
    try:
        for first in range(0, size, _BATCH):
            output, target = predict(client, np.arange(first, min(first + _BATCH, size), dtype=np.int64))
            answers = _answers(output, target, job.loss, tally)
            if answers is None or answers[1]:  # the mean over no answers is NaN
                scores += float(job.loss(output, target)) * len(target), *(answers or (0, 0))
                counted += len(target)
    except Exception as error:
        raise TrainingError(f"{job.test.describe([client])}: {type(error).__name__}: {error}") from error
    scores[0] = scores[0] * (size / counted) if counted else math.nan


def _answers(output: Any, target: Tensor, loss: Loss, tally: np.ndarray) -> tuple[int, int] | None:
    """The right answers and those asked for, or `None` where the output does not choose among classes."""
    if not isinstance(output, Tensor):
        return None
    for known, threshold in _THRESHOLDS.items():
        if loss is known or type(loss) is known:
            return int((((output > threshold) == (target > 0.5)) & ~output.isnan()).sum()), target.numel()
    if target.is_floating_point() or (axis := _class_axis(output, target, loss)) is None:
        return None
    # Small NumPy operations cost less than torch's, and do not hand the GIL to another core each time.
    values, labels = (output.float() if output.dtype == torch.bfloat16 else output).detach().numpy(), target.numpy()
    asked = (labels >= 0) & (labels < values.shape[axis]) & (labels != getattr(loss, "ignore_index", -1))
    if labels.ndim > 1:
        asked &= _unpadded(output, target, loss, axis).numpy()
    right = asked & (values.argmax(axis) == labels) & ~np.isnan(values.max(axis))
    if len(tally):
        np.add.at(tally, labels[asked].astype(np.int64), np.stack([right[asked], asked[asked]], 1))
    return int(np.count_nonzero(right)), int(np.count_nonzero(asked))


def _class_axis(output: Tensor, target: Tensor, loss: Loss) -> int | None:
    """Axis 1, as torch's losses have it, or the last. Where both fit, the one that the loss rewards."""
    axes = sorted({1, output.ndim - 1}) if output.ndim == target.ndim + 1 else []
    shape = tuple(output.shape)
    fitting = [axis for axis in axes if shape[axis] > 1 and shape[:axis] + shape[axis + 1 :] == target.shape]

    def loss_if_perfect(axis: int) -> float:
        labels = target.long().clamp(0, output.shape[axis] - 1).unsqueeze(axis)
        return float(loss(torch.full_like(output, 0.1).scatter_(axis, labels, 0.9), target.clone()))

    return min(fitting, key=loss_if_perfect) if len(fitting) > 1 else next(iter(fitting), None)


@torch.enable_grad()
def _unpadded(output: Tensor, target: Tensor, loss: Loss, axis: int) -> Tensor:
    """The positions that the loss depends on, which leaves out padding however the loss marks it."""
    undecided = torch.full_like(output, 1 / output.shape[axis], requires_grad=True)
    [gradient] = torch.autograd.grad(loss(undecided.clone(), target.clone()), undecided)
    return (gradient != 0).any(axis)
