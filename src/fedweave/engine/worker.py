"""A client's turn and its evaluation, written once for every engine path."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Report, Task
from fedweave.core.randomness import generator
from fedweave.core.workspace import Batch, Vector, Workspace
from fedweave.engine.clients import Rows, TensorRows
from fedweave.engine.job import Job

OUT = Vector(2)
"""Where the update goes: its own row, or the chunk's running sum."""

_DIVERGED = 1e3  # an update this many times longer than the model (and than the largest target) is no update


class Trainer(Protocol):
    """What the engine hands work to: a worker, or a worker in another process."""

    def train(self, tasks: Sequence[Task], out: Tensor) -> list[Report]:
        """Fill `out` with the updates: a matrix gets one per row, a vector their weighted sum."""

    def evaluate(self, model: Snapshot, clients: Sequence[int], seed: int) -> np.ndarray:
        """A row of `scoring.SCORE_COLUMNS` for each test client."""


class Worker(Workspace):
    """One core's vectors, and the steps of a turn. Subclasses supply the arithmetic."""

    task: Task
    rows: Rows

    def __init__(self, job: Job) -> None:
        self.job = job
        self.cancelled = False
        self.orders: list[np.ndarray] = []
        self.tensors = [self._allocate() for _ in range(OUT + 1)]
        self._vectors_in_use = self._rows_seen = self._size = 0
        self._measured: tuple[Snapshot | None, float] = None, 0.0

    def train(self, tasks: Sequence[Task], out: Tensor) -> list[Report]:
        pipeline, reports, summing, empty = self.job.pipeline, [], out.ndim == 1, True
        self.bind(OUT, out if summing else out[0])
        for at, task in enumerate(tasks):
            if not summing:
                self.bind(OUT, out[at])
            report = self._turn(task, self.weights if summing else OUT)
            reports.append(report)
            if summing and report.failure is None:
                self.blend(OUT, pipeline.summing_weight(task, report), self.weights, 1.0, None if empty else OUT)
                empty = False
        if summing and empty:
            out.zero_()
        self.settle()
        self.bind(OUT, self.tensors[self.weights])  # lets go of the caller's memory
        return reports

    def _turn(self, task: Task, update: Vector) -> Report:
        self.begin(task)
        try:
            state = self.job.pipeline.local(self, task.state)
        except Exception as error:
            who = self.job.train.describe([task.client])
            raise TrainingError(f"round {task.version + 1}, {who}: {type(error).__name__}: {error}") from error
        length = self.subtract(update, self.start, self.weights)
        loss, buffers = self.total_loss() / max(self._rows_seen, 1), self.changed_buffers()
        if failure := self._failure(length, buffers):
            return Report(task.number, failure)
        effective_steps = max(self.steps, 1) if self.effective_steps is None else self.effective_steps
        return Report(task.number, None, loss, self.steps, effective_steps, buffers, state)

    def begin(self, task: Task) -> None:
        self.task, self.client, self.version = task, task.client, task.version
        self.rows = self.job.train.rows[task.client]
        self._size = len(self.rows)
        self.steps, self.effective_steps, self.orders = 0, None, []
        self._vectors_in_use, self._rows_seen = OUT + 1, 0
        self.bind(self.start, task.start.weights)
        self.blend(self.weights, 1.0, self.start)

    def _failure(self, length: float, buffers: Mapping[str, Tensor]) -> str | None:
        start = self.task.start
        if self._measured[0] is not start:
            self._measured = start, _DIVERGED * max(1.0, float(start.weights.norm()))
        broken = any((~new.isfinite() & (new != start.buffers[name])).any() for name, new in buffers.items())
        if length <= self._measured[1] and not broken:
            return None
        rows = self.rows
        x, y = (rows.x, rows.y) if isinstance(rows, TensorRows) else rows.take(np.arange(min(len(rows), 1024)))
        if not (x.isfinite().all() and y.isfinite().all()):
            return "NaN or infinite values in the data"
        if not broken and y.is_floating_point() and length <= _DIVERGED * float(y.abs().max()):
            return None
        return "training diverged" if math.isfinite(length) else "training diverged to NaN or infinity"

    def batches(self, size: int | None, epochs: int = 1) -> Iterator[Batch]:
        if size is not None and size < 1:
            raise ValueError(f"the batch size must be at least 1, not {size}")
        rows = self._size
        size = size or rows
        for _ in range(epochs):
            epoch = len(self.orders)
            self.orders.append(generator(self.task.seed, "shuffle", epoch).permutation(rows))
            for first in range(0, rows, size):
                self.steps += 1
                yield Batch(epoch, first, min(size, rows - first))

    def descend(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        if self.cancelled:
            raise TrainingError("the run was stopped")
        if not 0 <= batch.first < batch.first + batch.size <= self._size:
            raise ValueError(f"{batch} lies outside this client's {self._size} rows")
        self.check_writable(into)
        self._rows_seen += batch.size
        self.step(weights, batch, lr, into)

    def check_writable(self, vector: Vector) -> None:
        if vector == self.start:
            raise ValueError("the starting weights are shared between clients and cannot be written to")

    def zeros(self) -> Vector:
        vector = Vector(self._vectors_in_use)
        self._vectors_in_use += 1
        if vector == len(self.tensors):
            self.tensors.append(self._allocate())
            self.bind(vector, self.tensors[vector])
        self.clear(vector)
        return vector

    def parameters(self, vector: Vector) -> list[Tensor]:
        return self.job.view.split(self.tensor(vector))

    def random(self, purpose: str) -> np.random.Generator:
        return generator(self.task.seed, f"local {purpose}")

    def reached_spans(self) -> list[slice]:
        """The parts of a vector that the last gradient reached, with neighbours joined."""
        spans: list[slice] = []
        for slot, reached in zip(self.job.view.slots, self.reached(), strict=True):
            if reached:
                start = spans.pop().start if spans and spans[-1].stop == slot.span.start else slot.span.start
                spans.append(slice(start, slot.span.stop))
        return spans

    def _allocate(self) -> Tensor:
        return torch.empty(self.job.view.size, dtype=self.job.view.dtype)

    def bind(self, vector: Vector, tensor: Tensor) -> None:
        self.tensors[vector] = tensor

    def settle(self) -> None:
        """Finish any deferred operations."""

    def changed_buffers(self) -> dict[str, Tensor]:
        return {}

    @abstractmethod
    def step(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        """`descend`, with its arguments checked."""

    @abstractmethod
    def clear(self, vector: Vector) -> None: ...

    @abstractmethod
    def subtract(self, into: Vector, x: Vector, y: Vector) -> float:
        """Set `into` to `x - y`, and return its length."""

    @abstractmethod
    def evaluate(self, model: Snapshot, clients: Sequence[int], seed: int) -> np.ndarray: ...
