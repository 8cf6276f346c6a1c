"""The operations of a local program, as far as they are the same on every engine path."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Task
from fedweave.core.randomness import Shuffler, generator
from fedweave.core.workspace import Batch, Vector, Workspace, cut_into_batches
from fedweave.engine.augmenting import Augmenter
from fedweave.engine.job import Job
from fedweave.engine.losses import Loss
from fedweave.engine.rows import Rows, hold_out

TURN_COLUMNS = 3
LOSS, _RIGHT_ANSWERS, LENGTH = range(TURN_COLUMNS)

_DIVERGED = 1e3  # training has diverged if it makes the weights this many times longer


def longest_sound(job: Job, start_length: float) -> float:
    """Trained weights that are longer than this have diverged."""
    return _DIVERGED * max(1.0, start_length, job.target_size)


class CoreWorkspace(Workspace):
    """One core's vectors, and the turn that is under way."""

    task: Task
    rows: Rows

    def __init__(self, job: Job) -> None:
        self.job, self.view = job, job.view
        self.counts = True
        """False while work is set aside."""
        self.augmenter = job.augment and Augmenter(job.augment, self.settle, job.pipeline.local.protects_records)
        self.cancelled = False
        self.orders: list[np.ndarray] = []
        """This turn's shuffles, one per epoch."""
        self.measures = np.empty((0, TURN_COLUMNS))
        """For each turn of the chunk: its summed loss, and the length of its final weights."""
        self.turn = 0
        self.tensors = [self._allocate(), self._allocate()]
        self._vectors_in_use = self._rows_seen = self.size = 0
        self._shuffler = Shuffler()
        self._held: Snapshot | None = None
        self._held_out: Rows | None = None
        self._limit = 0.0
        self._sound = True
        """Whether all that this turn has saved is finite."""

    def begin(self, task: Task) -> None:
        self.task, self.client, self.version = task, task.client, task.version
        self.rows, self._held_out = self._rows_of(task)
        self.size = len(self.rows) if self._held_out else int(self.job.train.sizes[task.client])
        self.brief, self.extra, self._sound = task.brief, None, True
        self.steps, self.effective_steps, self.orders = 0, None, []
        self._vectors_in_use, self._rows_seen = 2, 0
        self._shuffler.restart(task.seed)
        self.hold(task.start)

    def hold(self, model: Snapshot) -> None:
        """Make `model` both the starting weights and the ones to work on."""
        if self._held is not model:  # otherwise `deliver` has just restored them
            self.settle()
            self.bind(self.start, model.weights)
            self.blend(self.weights, 1.0, self.start)
            self._limit = longest_sound(self.job, float(model.weights.dot(model.weights)) ** 0.5)
        self._held = None

    def batches(self, size: int | None, epochs: int = 1) -> Iterator[Batch]:
        for _ in range(epochs):
            epoch = len(self.orders)
            self.orders.append(self._shuffler.permutation(self.size))
            for batch in cut_into_batches(epoch, self.size, size):
                self.steps += self.counts
                yield batch

    def batch_of(self, rows: np.ndarray) -> Batch:
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.size:
            raise ValueError(f"the rows of a batch must lie from 0 to {self.size - 1}")
        self.orders.append(np.array(rows, np.int64))
        self.steps += self.counts
        return Batch(len(self.orders) - 1, 0, len(rows))

    def descend(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        if self.cancelled:
            raise TrainingError("the run was stopped")
        if not 0 <= batch.first < batch.first + batch.size <= len(self.orders[batch.epoch]):
            raise ValueError(f"{batch} lies outside this client's {self.size} rows")
        self.check_writable(into)
        self._rows_seen += batch.size * self.counts
        self.step(weights, batch, lr, into)

    def locate(self, batch: Batch) -> tuple[Rows, np.ndarray]:
        """The rows that hold a batch, and its places in them."""
        order = self.orders[batch.epoch]
        if self.augmenter:
            return self.augmenter.locate(self.rows, order, batch, self.task.seed)
        return self.rows, order[batch.first : batch.first + batch.size]

    def take(self, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, places = self.locate(batch)
        return rows.take(places)

    @property
    def loss_function(self) -> Loss:  # type: ignore[override]
        return self.job.loss

    def length(self, vector: Vector) -> float:
        self.settle()
        return float(self.tensors[vector].dot(self.tensors[vector])) ** 0.5

    def load(self, values: Tensor, into: Vector) -> None:
        self.check_writable(into)
        if values.shape != (self.view.size,):
            raise ValueError(f"a vector holds {self.view.size} values, not shape {tuple(values.shape)}")
        self.settle()
        self.tensors[into].copy_(values.detach())

    def save(self, vector: Vector) -> Tensor:
        self._sound &= math.isfinite(self.length(vector))
        return self.tensors[vector].clone()

    def buffers(self) -> dict[str, Tensor]:
        return {}

    @contextmanager
    def aside(self) -> Iterator[None]:
        counted, self.counts = self.counts, False
        before = self.save_buffers()
        try:
            yield
        finally:
            self.counts = counted
            self.load_buffers(before)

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

    def note_loss(self, loss: Tensor, batch: Batch) -> None:
        """A batch whose labels are all ignored has a loss of NaN, but a gradient of zero."""
        if not self.counts:
            return
        if math.isnan(value := loss.item()):
            self._rows_seen -= batch.size
        else:
            self.measures[self.turn, LOSS] += value * batch.size

    def total_loss(self) -> float:
        self.settle()
        return float(self.measures[self.turn, LOSS])

    def parameters(self, vector: Vector) -> list[Tensor]:
        return self.job.view.split(self.tensor(vector))

    def random(self, purpose: str) -> np.random.Generator:
        return generator(self.task.seed, f"local {purpose}")

    def reached_spans(self) -> list[slice]:
        """The parts of a vector that the last gradient reached, with neighbours joined."""
        return self.job.view.spans(self.reached())

    def _allocate(self) -> Tensor:
        return torch.empty(self.job.view.size, dtype=self.job.view.dtype, device=self.job.device)

    def bind(self, vector: Vector, tensor: Tensor) -> None:
        self.tensors[vector] = tensor

    def settle(self) -> None:
        """Finish any deferred operations."""

    @abstractmethod
    def step(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        """`descend`, with its arguments checked."""

    def _rows_of(self, task: Task) -> tuple[Rows, Rows | None]:
        """Those to train on, and those held out, which are the same on every turn."""
        rows, share = self.job.train.rows[task.client].at(task.version), self.job.pipeline.held_out
        return hold_out(rows, share, generator(0, "held out", task.client)) if share else (rows, None)
