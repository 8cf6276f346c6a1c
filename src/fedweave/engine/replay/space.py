"""The values that synthetic rows may take, and their loss."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedweave.core.replay import Synthetic
from fedweave.engine.job import Job

_CLIENTS_SEEN, _ROWS_SEEN = 100, 32
_FIRST_NOISE = 0.3


class _Scale:
    """Values are optimised in units of the real ones' deviation, so that one rate suits any data."""

    def __init__(self, real: Tensor) -> None:
        finite = real[real.isfinite()].double()
        self._mean, self._deviation = float(finite.mean()), float(finite.std(correction=0)) or 1.0
        self._range = [(float(end) - self._mean) / self._deviation for end in finite.aminmax()]
        self._dtype = real.dtype

    def decode(self, values: Tensor) -> Tensor:
        return (values * self._deviation + self._mean).to(self._dtype)

    def confine(self, values: Tensor) -> None:
        values.clamp_(*self._range)


class Space:
    """Inputs and real-valued targets stay within the range of a sample of real rows. Class labels are logits."""

    def __init__(self, job: Job, output: Any) -> None:
        seen = islice(filter(len, job.train.rows.values()), _CLIENTS_SEEN)
        parts = [rows.take(np.arange(min(len(rows), _ROWS_SEEN))) for rows in seen]
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))
        if not x.is_floating_point():
            raise ValueError(f"it optimises inputs, which must be real numbers, but these are {x.dtype}, as for tokens")
        self._loss, self._dtype = job.loss, job.view.dtype
        self._inputs, self._targets = _Scale(x), _Scale(y) if y.is_floating_point() else None
        self._takes_probabilities = job.loss is F.cross_entropy or type(job.loss) is nn.CrossEntropyLoss
        labelled = isinstance(output, Tensor) and output.ndim == y.ndim + 1
        if not (self._targets or (labelled and (y.ndim == 1 or self._takes_probabilities))):
            raise ValueError("the targets must be real numbers, one class label per row, or labels for cross-entropy")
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
        if self._targets or self._takes_probabilities:
            return self._loss(output, targets)

        def of_one(row: Tensor, label: Tensor) -> Tensor:
            return self._loss(row[None].clone(), label[None]).reshape(())

        by_label = torch.vmap(torch.vmap(of_one, (None, 0)), (0, None))(output, torch.arange(output.shape[1]))
        return (targets * by_label.nan_to_num(0.0)).sum(1).mean()  # an ignored label's loss is NaN
