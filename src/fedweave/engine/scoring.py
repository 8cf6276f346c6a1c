"""A model's loss and right answers on a client's rows, for any loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedweave.core.batches import PADDING, logits_of
from fedweave.core.errors import TrainingError
from fedweave.engine.job import Job
from fedweave.engine.losses import Loss, plainly, token_loss
from fedweave.engine.rows import Rows

SCORE_COLUMNS = 3
"""The loss times the rows, the right answers, and the answers asked for."""

_BATCH = 128
_BATCH_BYTES = 1 << 26  # of outputs, which a language model makes by the gigabyte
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
    outputs: list[list[tuple[Tensor, Tensor]]]
    """For each client, its batches' outputs and targets, where they were asked for."""

    @classmethod
    def zeros(cls, clients: int, job: Job) -> Self:
        return cls(
            np.zeros((clients, SCORE_COLUMNS)), np.zeros((job.classes, 2), np.int64), [[] for _ in range(clients)]
        )

    def fill(self, places: Sequence[int], part: Scores) -> None:
        """Take in the scores of the clients at these places."""
        self.clients[places] = part.clients
        np.add(self.classes, part.classes, out=self.classes)
        for at, outputs in zip(places, part.outputs, strict=True):
            self.outputs[at] = outputs


class Request(NamedTuple):
    """What an evaluation is of."""

    purpose: str
    seed: int
    keeps_outputs: bool = False


class Piece(NamedTuple):
    """Some of one client's rows."""

    at: int
    rows: Rows
    chosen: np.ndarray


Predict = Callable[[list[Piece]], list[tuple[Any, Tensor]]]
"""Gives the output and the targets for each piece."""

Describe = Callable[[list[int]], str]
"""Names the clients at these places in a list."""


@torch.no_grad()
def score_clients(
    job: Job, clients: Sequence[Rows], describe: Describe, predict: Predict, keep: bool = False
) -> Scores:
    scores, counted = Scores.zeros(len(clients), job), np.zeros(len(clients))
    for batch in _batches(clients, job.pools, min(max(_BATCH_BYTES // max(job.output_bytes, 1), 1), _BATCH)):
        try:
            for piece, prediction in zip(batch, predict(batch), strict=True):
                loss, output, target = plainly(job.loss, *prediction)
                if keep:  # copies, since a loss may change them in place
                    scores.outputs[piece.at].append((logits_of(output).clone(), target.clone()))
                answers = _answers(output, target, loss, scores.classes)
                if answers is None or answers[1]:  # the mean over no answers is NaN
                    weight = answers[1] if answers and loss is token_loss else len(target)
                    scores.clients[piece.at] += float(loss(output, target)) * weight, *(answers or (0, 0))
                    counted[piece.at] += weight
        except Exception as error:
            if len(batch) > 1:  # alone, the client at fault raises an error that names only itself
                for piece in batch:
                    score_clients(job, [piece.rows], partial(_only, describe, piece.at), predict)
            who = describe([piece.at for piece in batch])
            raise TrainingError(f"{who}: {type(error).__name__}: {error}") from error
    sizes = np.array([len(rows) for rows in clients])
    scores.clients[:, 0] *= np.divide(sizes, counted, out=np.full(len(sizes), math.nan), where=counted > 0)
    return scores


def _only(describe: Describe, at: int, _: list[int]) -> str:
    return describe([at])


def _batches(clients: Sequence[Rows], pools: bool, size: int) -> Iterator[list[Piece]]:
    """With `pools`, small clients share a batch."""
    batch, room = list[Piece](), size
    for at, rows in enumerate(clients):
        for first in range(0, len(rows), size):
            chosen = np.arange(first, min(first + size, len(rows)), dtype=np.int64)
            if batch and (len(chosen) > room or not pools):
                yield batch
                batch, room = [], size
            batch.append(Piece(at, rows, chosen))
            room -= len(chosen)
    if batch:
        yield batch


def _answers(output: Any, target: Tensor, loss: Loss, tally: np.ndarray) -> tuple[int, int] | None:
    """The right answers and those asked for, or `None` where the output does not choose among classes."""
    if not isinstance(output := logits_of(output) if target.ndim == 1 else output, Tensor):
        return None
    if loss is token_loss:
        best, guesses = output.max(-1)
        return int(((guesses == target) & ~best.isnan()).sum()), int((target != PADDING).sum())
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
