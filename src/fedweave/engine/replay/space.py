"""The values that synthetic rows may take, and their loss."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedweave.core.replay import Synthetic
from fedweave.engine.job import Job
from fedweave.engine.rows import TensorRows

_CLIENTS_SEEN, _ROWS_SEEN = 100, 32
_FIRST_NOISE = 0.3


class _Scale:
    """Values are optimised in units of the real ones' deviation, so that one rate suits any data."""

    def __init__(self, real: Tensor, dtype: torch.dtype) -> None:
        finite, self._dtype = real[real.isfinite()].double(), dtype
        self._mean, self._deviation = float(finite.mean()), float(finite.std(correction=0)) or 1.0
        self._ends = [float(end) for end in finite.aminmax()]

    def decode(self, values: Tensor) -> Tensor:
        decoded = (values * self._deviation + self._mean).to(self._dtype)
        # Rounding must not carry a probability past 1, and a clamp must not stop the slope there.
        return decoded + (decoded.detach().clamp(*self._ends) - decoded.detach())

    def confine(self, values: Tensor) -> None:
        values.clamp_(*((end - self._mean) / self._deviation for end in self._ends))


class Space:
    """Inputs stay within the range of a sample of real rows.

    Labels that choose among the model's outputs become logits. Any other targets are real numbers.
    """

    def __init__(self, job: Job, output: Any) -> None:
        clients = list(filter(len, job.train.rows.values()))
        parts = [
            rows.take(np.arange(min(len(rows), _ROWS_SEEN))) for rows in clients[:: -(-len(clients) // _CLIENTS_SEEN)]
        ]
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))
        if not x.is_floating_point():
            raise ValueError(f"it optimises inputs, which must be real numbers, but these are {x.dtype}, as for tokens")
        self._loss, self._dtype, self._inputs, self._targets = job.loss, job.view.dtype, _Scale(x, x.dtype), None
        self._entropy = nn.CrossEntropyLoss() if job.loss is F.cross_entropy else job.loss
        self._by_label = self._table_by_vmap
        labelled = isinstance(output, Tensor) and output.ndim == y.ndim + 1 and output.shape[1] > 1
        if y.is_floating_point() or not labelled:  # all rows count, since the rare ones are what this is for
            self._targets = _Scale(
                torch.cat([y, *(rows.y for rows in clients if isinstance(rows, TensorRows))]), x.dtype
            )
        elif type(self._entropy) is not nn.CrossEntropyLoss:
            if y.ndim > 1:
                raise ValueError("with several labels per row, the loss must be torch's cross-entropy")
            try:
                with warnings.catch_warnings(action="error"):
                    torch.testing.assert_close(self._table_by_vmap(output[:1]), self._table(output[:1]), equal_nan=True)
            except RuntimeError, ValueError, AssertionError, Warning:
                self._by_label = self._table
        self._shapes = x.shape[1:], (y if self._targets else output).shape[1:]

    def noise(self, rows: int, random: np.random.Generator) -> Synthetic:
        x, y = (torch.from_numpy(random.standard_normal((rows, *shape))).to(self._dtype) for shape in self._shapes)
        x *= _FIRST_NOISE
        self.confine(x, y)
        return Synthetic(x, y)

    def confine(self, x: Tensor, y: Tensor) -> None:
        self._inputs.confine(x)
        if self._targets:
            self._targets.confine(y)

    def decode(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._inputs.decode(x), self._targets.decode(y) if self._targets else y.softmax(1)

    def loss(self, output: Any, targets: Tensor) -> Tensor:
        """The user's loss; for class probabilities, its expectation."""
        if self._targets:
            return self._loss(output, targets)
        if type(self._entropy) is nn.CrossEntropyLoss:
            return _expected_entropy(self._entropy, output, targets)
        return (targets * self._by_label(output).nan_to_num(0.0)).sum(1).mean()  # an ignored label's loss is NaN

    def _loss_of(self, row: Tensor, label: Tensor) -> Tensor:
        return self._loss(row[None].clone(), label[None]).reshape(())

    def _table(self, output: Tensor) -> Tensor:
        """Each row's loss under each label."""
        labels = torch.arange(output.shape[1])
        return torch.stack([torch.stack([self._loss_of(row, label) for label in labels]) for row in output])

    def _table_by_vmap(self, output: Tensor) -> Tensor:
        return torch.vmap(torch.vmap(self._loss_of, (None, 0)), (0, None))(output, torch.arange(output.shape[1]))


def _expected_entropy(loss: nn.CrossEntropyLoss, output: Tensor, probabilities: Tensor) -> Tensor:
    """For labels torch divides by the sum of their weights, but for probabilities it would divide by their number."""
    if loss.weight is None and loss.ignore_index < 0:
        return F.cross_entropy(output, probabilities, reduction=loss.reduction, label_smoothing=loss.label_smoothing)
    counted = torch.arange(output.shape[1]) != loss.ignore_index
    weights = counted.to(output.dtype) if loss.weight is None else counted * loss.weight
    total = F.cross_entropy(output, probabilities, weights, reduction="sum", label_smoothing=loss.label_smoothing)
    return total / (probabilities.movedim(1, -1) * weights).sum() if loss.reduction == "mean" else total
