"""A client's turn and its evaluation, written once for every engine path."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Answer, Report, Task
from fedweave.core.parts import Need
from fedweave.core.randomness import Shuffler, derive, generator
from fedweave.core.workspace import Batch, Vector, Workspace, cut_into_batches
from fedweave.engine.augmenting import Augmenter
from fedweave.engine.clients import Clients
from fedweave.engine.job import Job
from fedweave.engine.rows import Rows, hold_out, in_parts
from fedweave.engine.scoring import Describe, Scores

TURN_COLUMNS = 3
LOSS, _RIGHT_ANSWERS, LENGTH = range(TURN_COLUMNS)

_DIVERGED = 1e3  # training has diverged if it makes the weights this many times longer


class Trainer(Protocol):
    """What the engine hands work to: a worker, or a worker in another process."""

    def train(self, tasks: Sequence[Task], out: Tensor) -> list[Report]:
        """Fill `out` with the updates: a matrix gets one per row, a vector their weighted sum."""

    def ask(self, tasks: Sequence[Task]) -> list[Answer]: ...

    def evaluate(self, model: Snapshot, clients: Sequence[int], states: Sequence[Any], seed: int) -> Scores:
        """Score test clients: on `model`, or on the personal model of one whose state is not `None`."""


class Worker(Workspace):
    """One core's vectors, and the steps of a turn. Subclasses supply the arithmetic."""

    task: Task
    rows: Rows

    def __init__(self, job: Job) -> None:
        self.job, self.view = job, job.view
        self.counts = True
        """False while work is set aside."""
        self.augmenter = job.augment and Augmenter(job.augment, self.settle)
        self.cancelled = False
        self.orders: list[np.ndarray] = []
        """This turn's shuffles, one per epoch."""
        self.measures = np.empty((0, TURN_COLUMNS))
        """For each turn of the chunk: its summed loss, and the length of its final weights."""
        self.turn = 0
        self.tensors = [self._allocate(), self._allocate()]
        self._vectors_in_use = self._rows_seen = self._size = 0
        self._shuffler = Shuffler()
        self._held: Snapshot | None = None
        self._held_out: Rows | None = None
        self._limit = 0.0

    def train(self, tasks: Sequence[Task], out: Tensor) -> list[Report]:
        """No result is read until the last turn is queued, so the compiled path runs them all in one go."""
        summing, turns = out.ndim == 1, []
        self.measures = np.zeros((len(tasks), TURN_COLUMNS))
        for self.turn, task in enumerate(tasks):
            report = self._run_program(task)
            final = (
                Snapshot(self.save(self.weights), {**task.start.buffers, **report.buffers}) if self._held_out else None
            )
            limit = self._limit if self._size and _buffers_are_usable(report, task) else -1.0
            if summing:
                self.deliver(out, self.job.pipeline.summing_weight(task, report), self.turn == 0, limit)
            else:
                self.deliver(out[self.turn], 1.0, True, limit)
            self._held = task.start
            if final:
                report.validation = self._validate(task, final)
            turns.append((report, limit, self._rows_seen, self.rows))  # queued operations may still read those rows
        self.settle()
        reports = []
        for (report, limit, seen, rows), (loss, _, length) in zip(turns, self.measures.tolist(), strict=True):
            report.loss = loss / max(seen, 1)
            reports.append(report if length <= limit else Report(report.number, _why_unusable(rows)))
        return reports

    def ask(self, tasks: Sequence[Task]) -> list[Answer]:
        """Clients that start from one model are measured in one pass."""
        pipeline, answers = self.job.pipeline, list[Answer]()
        for start, same in groupby(tasks, lambda task: task.start):
            group = list(same)
            rows, describe = [self._rows_of(task)[0] for task in group], _namer(self.job.train, group)
            measured = pipeline.needs(Need.LOSSES)
            totals = self.score(start, rows, describe, derive(group[0].seed, "ask")).clients if measured else None
            for at, (task, own) in enumerate(zip(group, rows, strict=True)):
                loss = float(totals[at, LOSS]) / len(own) if totals is not None and len(own) else math.nan
                content = self._answer(task) if len(own) and pipeline.local.defines("answer") else None
                usable = len(own) and (math.isfinite(loss) or not measured)
                if usable and (content is None or content.isfinite().all()):
                    answers.append(Answer(task.number, None, len(own), loss, content))
                else:
                    answers.append(Answer(task.number, _why_unusable(own)))
        return answers

    def evaluate(self, model: Snapshot, clients: Sequence[int], states: Sequence[Any], seed: int) -> Scores:
        test, scores = self.job.test, Scores.zeros(len(clients), self.job)
        assert test
        shared = [at for at, state in enumerate(states) if state is None]
        for places in filter(None, (shared, *([at] for at, state in enumerate(states) if state is not None))):
            used = model if places is shared else self.job.pipeline.local.personal(model, states[places[0]])
            members = [clients[at] for at in places]
            found = self.score(used, [test.rows[client] for client in members], _namer(test, members), seed)
            scores.clients[places] = found.clients
            np.add(scores.classes, found.classes, out=scores.classes)
        return scores

    def _answer(self, task: Task) -> Tensor | None:
        self.measures, self.turn = np.zeros((1, TURN_COLUMNS)), 0
        self.begin(task)
        with self._blamed(task):
            return self.answer()

    def _validate(self, task: Task, final: Snapshot) -> tuple[float, float]:
        assert self._held_out
        rows, describe, seed = self._held_out, _namer(self.job.train, [task]), derive(task.seed, "validate")
        before, after = (self.score(model, [rows], describe, seed).clients[0, LOSS] for model in (task.start, final))
        return float(before) / len(rows), float(after) / len(rows)

    def _rows_of(self, task: Task) -> tuple[Rows, Rows | None]:
        """Those to train on, and those held out, which are the same on every turn."""
        rows, share = self.job.train.rows[task.client].at(task.version), self.job.pipeline.held_out
        return hold_out(rows, share, generator(0, "held out", task.client)) if share else (rows, None)

    @contextmanager
    def _blamed(self, task: Task) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            who = self.job.train.describe([task.client])
            raise TrainingError(f"round {task.version + 1}, {who}: {type(error).__name__}: {error}") from error

    def _run_program(self, task: Task) -> Report:
        self.begin(task)
        pipeline, state = self.job.pipeline, task.state
        with self._blamed(task):
            if self._size:  # a lazily built client may prove to be empty
                state = pipeline.local(self, state)
                if pipeline.upload:
                    pipeline.upload(self)
        steps = self.steps, max(self.steps, 1) if self.effective_steps is None else self.effective_steps
        buffers = self.buffers().items()
        changed = {name: new.clone() for name, new in buffers if not torch.equal(new, task.start.buffers[name])}
        return Report(task.number, None, self._size, 0.0, *steps, changed, state, self.extra)

    def begin(self, task: Task) -> None:
        self.task, self.client, self.version = task, task.client, task.version
        self.rows, self._held_out = self._rows_of(task)
        self._size = len(self.rows) if self._held_out else int(self.job.train.sizes[task.client])
        self.brief, self.extra = task.brief, None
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
            length = float(model.weights.dot(model.weights)) ** 0.5
            self._limit = _DIVERGED * max(1.0, length, self.job.target_size)
        self._held = None

    def batches(self, size: int | None, epochs: int = 1) -> Iterator[Batch]:
        for _ in range(epochs):
            epoch = len(self.orders)
            self.orders.append(self._shuffler.permutation(self._size))
            for batch in cut_into_batches(epoch, self._size, size):
                self.steps += self.counts
                yield batch

    def descend(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        if self.cancelled:
            raise TrainingError("the run was stopped")
        if not 0 <= batch.first < batch.first + batch.size <= self._size:
            raise ValueError(f"{batch} lies outside this client's {self._size} rows")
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

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return self.job.loss(output, target)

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
        self.settle()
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

    def answer(self) -> Tensor | None:
        """The local program's, which needs the model itself."""
        raise NotImplementedError

    @abstractmethod
    def step(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        """`descend`, with its arguments checked."""

    @abstractmethod
    def deliver(self, out: Tensor, factor: float, fresh: bool, limit: float) -> None:
        """Note the weights' length and, if it is within `limit`, add `factor` times the update to `out`.

        With `fresh`, `out` starts from zero. The weights end up equal to `start` again.
        """

    @abstractmethod
    def score(self, model: Snapshot, clients: Sequence[Rows], describe: Describe, seed: int) -> Scores:
        """In evaluation mode."""


def _namer(population: Clients, members: Sequence[Task] | Sequence[int]) -> Describe:
    clients = [member.client if isinstance(member, Task) else member for member in members]
    return lambda places: population.describe([clients[at] for at in places])


def _why_unusable(rows: Rows) -> str:
    if not len(rows):
        return "no rows"
    finite = all(values.isfinite().all() for part in in_parts(rows) for values in part)
    return "training diverged" if finite else "NaN or infinite values in the data"


def _buffers_are_usable(report: Report, task: Task) -> bool:
    """A buffer may hold infinities of its own, such as an attention mask."""
    return all((new.isfinite() | (new == task.start.buffers[name])).all() for name, new in report.buffers.items())
