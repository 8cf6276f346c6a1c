"""A cohort's vectors as matrices with a row per client, and a local program's operations on many rows at once."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.core.flat import Snapshot
from fedweave.core.workspace import Vector, Workspace
from fedweave.engine.job import Job
from fedweave.engine.rows import Rows
from fedweave.engine.stacked.device import pinned, sent
from fedweave.engine.stacked.gradients import Gradients
from fedweave.engine.stacked.graphs import Graphs
from fedweave.engine.stacked.pool import Pool

_ALIGNMENT = 64  # values; matrix products are faster on aligned rows
_SETTINGS = 3  # the columns of a step's table after the batch's places: its size, its rate, and the rows that count

Descent = tuple[Rows, np.ndarray, float, bool]
"""The rows that hold a batch, its places in them, the rate, and whether its loss counts."""


class Stack:
    """An operation takes the rows that it is for, in ascending order, and each one's own arguments."""

    def __init__(self, job: Job, gradients: Gradients, pool: Pool, capacity: int, batch: int) -> None:
        """Batches are padded to `batch` rows, or to a power of two where that is 0 or too few."""
        self._job, self.gradients, self._pool, self.capacity, self._batch = job, gradients, pool, capacity, batch
        self._matrices: list[Tensor] = []
        width = max((span.stop for span in gradients.statistics.values()), default=0)
        self.statistics = self.matrix(Workspace.start).new_zeros(capacity, width)
        self.losses = self.statistics.new_zeros(capacity, 2, dtype=torch.float64)
        """For each row, its summed loss, and the rows of those batches that had none."""
        self._tables: dict[int, Tensor] = {}
        self._staged: dict[int, tuple[Tensor, Tensor]] = {}
        self._graphs = Graphs(job.device) if job.device.type == "cuda" and gradients.is_static else None

    def matrix(self, vector: int) -> Tensor:
        while len(self._matrices) <= vector:
            self._matrices.append(self._new_matrix())
        return self._matrices[vector]

    def begin(self, starts: Sequence[Snapshot]) -> None:
        first = 0
        for start, same in groupby(starts):
            rows = slice(first, first := first + len(list(same)))
            self.matrix(Workspace.start)[rows] = self.matrix(Workspace.weights)[rows] = start.weights
            if self.gradients.statistics:
                self.statistics[rows] = torch.cat([start.buffers[name] for name in self.gradients.statistics])
        self._job.view.write_buffers(starts[0], self.gradients.model)
        self.losses.zero_()

    def clear(self, vector: Vector, rows: list[int], _: list[Any]) -> None:
        self.matrix(vector)[self._index(rows)] = 0

    def blend(
        self, into: Vector, x: Vector, y: Vector | None, rows: list[int], factors: list[tuple[float, float]]
    ) -> None:
        at, (a, b) = self._index(rows), self._columns(factors)
        blended = self.matrix(x)[at] * a
        self.matrix(into)[at] = blended if y is None else blended.addcmul_(self.matrix(y)[at], b)

    def add_reached(self, into: Vector, x: Vector, rows: list[int], factors: list[tuple[float]]) -> None:
        at, [a] = self._index(rows), self._columns(factors)
        for span in self._job.view.spans(self.gradients.reached):
            self.matrix(into)[at, span] += self.matrix(x)[at, span] * a

    def descend(self, weights: Vector, into: Vector, rows: list[int], descents: list[Descent]) -> None:
        """It runs on the first rows up to one of a few widths. Those that take no part have a batch of size 0."""
        sources, places, rates, counts = zip(*descents, strict=True)
        sizes, firsts = (
            np.fromiter(map(len, places), np.int64),
            np.fromiter(map(self._pool.first_of, sources), np.int64),
        )
        largest, is_pooled = int(sizes.max()), bool(firsts.min() >= 0)
        batch = self._batch if largest <= self._batch else 1 << (largest - 1).bit_length()
        x, y = (self._pool.x, self._pool.y) if is_pooled else self._stage(batch, sources, places)
        chosen = np.concatenate(places) + firsts.repeat(sizes) if is_pooled else np.arange(sizes.sum())
        ends, width = sizes.cumsum(), min(_bucket(rows[-1] + 1), self.capacity)
        table = np.zeros((width, batch + _SETTINGS))
        table[rows, :batch] = chosen[np.minimum((ends - sizes)[:, None] + np.arange(batch), ends[:, None] - 1)]
        table[rows, batch:] = np.array([sizes, rates, sizes * counts]).T
        if batch not in self._tables:
            self._tables[batch] = self.losses.new_zeros(self.capacity, batch + _SETTINGS)
        own, key = self._tables[batch][:width], (weights, into, width, batch, is_pooled)
        step = partial(self._step, weights, into, own, x, y)
        if self._graphs is not None and key not in self._graphs:
            own.zero_()
            self._graphs.capture(key, step)
        own.copy_(pinned(table, self._job.device), non_blocking=True)
        (step if self._graphs is None else self._graphs[key])()

    def _step(self, weights: Vector, into: Vector, table: Tensor, x: Tensor, y: Tensor) -> None:
        width, places, counted = len(table), table[:, :-_SETTINGS].long(), table[:, -1]
        sizes, rates, _ = table[:, -_SETTINGS:].to(self._job.view.dtype).unbind(1)
        x, y = (values.index_select(0, places.flatten()).unflatten(0, places.shape) for values in (x, y))
        losses, gradients = self.gradients(self.matrix(weights)[:width], self.statistics[:width], x, y, sizes)
        parts = [
            sizes.new_zeros(width, slot.shape.numel()) if own is None else own.reshape(width, -1)
            for slot, own in zip(self._job.view.slots, gradients, strict=True)
        ]
        # A rate of zero would not do for those that take no part, whose gradient may be NaN.
        slopes = torch.cat(parts, 1).masked_fill_(sizes[:, None] == 0, 0)
        self.matrix(into)[:width].addcmul_(slopes, rates[:, None], value=-1)
        summed = (losses * counted).nan_to_num(0, torch.inf, -torch.inf)
        self.losses[:width] += torch.stack([summed, losses.isnan() * counted], 1)

    def _stage(self, batch: int, sources: Sequence[Rows], places: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Send rows that are not in the pool, to addresses that stay the same."""
        taken = [
            torch.cat(each)
            for each in zip(*map(lambda rows, own: rows.take(own), sources, places, strict=True), strict=True)
        ]
        if batch not in self._staged:
            x, y = (own.new_zeros(self.capacity * batch, *own.shape[1:], device=self._job.device) for own in taken)
            self._staged[batch] = x, y
        for room, values in zip(self._staged[batch], taken, strict=True):
            room[: len(values)] = values
        return self._staged[batch]

    def _index(self, rows: list[int]) -> slice | Tensor:
        are_neighbours = rows[-1] - rows[0] + 1 == len(rows)
        return slice(rows[0], rows[-1] + 1) if are_neighbours else sent(np.array(rows), self._job.device)

    def _columns(self, factors: Sequence[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return sent(np.array(factors, float), self._job.device).to(self._job.view.dtype).split(1, 1)

    def _new_matrix(self) -> Tensor:
        view = self._job.view
        padded = -(-view.size // _ALIGNMENT) * _ALIGNMENT
        return torch.zeros(self.capacity, padded, dtype=view.dtype, device=self._job.device)[:, : view.size]


def _bucket(width: int) -> int:
    """Rounded up to one of four widths for each doubling."""
    unit = 1 << max((width - 1).bit_length() - 3, 0)
    return -(-width // unit) * unit
