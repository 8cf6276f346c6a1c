"""The server: a state machine with no I/O, clock or threads. It hands out tasks and takes results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Delivery, Report, Task
from fedweave.core.parts import Pipeline, Roster
from fedweave.core.randomness import derive, generator
from fedweave.core.updates import Updates


class Failure(NamedTuple):
    """An update that was left out."""

    round: int
    client: int
    reason: str


class Step(NamedTuple):
    """What one server step did."""

    round: int
    clients: list[int]
    failures: list[Failure]
    figures: dict[str, float]


@dataclass
class ServerState:
    """All that lasts from one step to the next."""

    model: Snapshot
    version: int = 0
    dispatched: int = 0
    in_flight: dict[int, Task] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)
    clients: dict[int, Any] = field(default_factory=dict)


class Server:
    """A runtime calls `dispatch`, passes finished tasks to `receive`, and calls `step` once `ready`."""

    def __init__(
        self, pipeline: Pipeline, model: Snapshot, groups: Sequence[slice], sizes: np.ndarray, seed: int
    ) -> None:
        self.state = ServerState(model)
        self._pipeline = pipeline
        self._groups = groups
        self._sizes = sizes
        self._seed = seed
        self._clients = np.flatnonzero(sizes)
        self._arrived: list[tuple[Task, Report]] = []
        self._values: list[Tensor] = []
        self._failures: list[Failure] = []

    @property
    def ready(self) -> bool:
        heard = bool(self._arrived or self._failures)
        return heard and self._pipeline.schedule.ready(self._roster(), self.state.parts.get("schedule"))

    def dispatch(self) -> list[Task]:
        """The tasks to start now."""
        state, schedule = self.state, self._pipeline.schedule
        random = generator(self._seed, "schedule", state.dispatched)
        clients, state.parts["schedule"] = schedule.select(self._roster(), random, state.parts.get("schedule"))
        tasks = [self._task(number, int(client)) for number, client in enumerate(clients, state.dispatched)]
        state.in_flight |= {task.number: task for task in tasks}
        state.dispatched += len(tasks)
        return tasks

    def receive(self, delivery: Delivery) -> None:
        """Buffer finished tasks. A delivery that does not fit raises a `ValueError` and changes nothing."""
        self._check(delivery)
        usable = [report.failure is None for report in delivery.reports]
        for report in delivery.reports:
            task = self.state.in_flight.pop(report.number)
            if report.failure is not None:
                self._failures.append(Failure(self.state.version + 1, task.client, report.failure))
                continue
            self._arrived.append((task, report))
            if report.state is not None or task.state is not None:
                self.state.clients[task.client] = report.state
        if any(usable):
            whole = all(usable) or not self._pipeline.keeps_rows
            self._values.append(delivery.values if whole else delivery.values[torch.tensor(usable)])

    def step(self) -> Step:
        """Apply the buffered updates. With none, the round passes and the model stays."""
        figures = self._apply(self._updates()) if self._arrived else {}
        self.state.version += 1
        step = Step(self.state.version, [task.client for task, _ in self._arrived], self._failures, figures)
        self._arrived, self._values, self._failures = [], [], []
        return step

    def _roster(self) -> Roster:
        return Roster(self.state.version, self._clients, self.state.in_flight.values(), len(self._arrived))

    def _task(self, number: int, client: int) -> Task:
        if not (0 <= client < len(self._sizes) and self._sizes[client]):
            raise ValueError(f"the schedule chose client {client}, which does not exist or has no data")
        weight = self._pipeline.schedule.weight(int(self._sizes[client]))
        seed = derive(self._seed, "task", client, number)
        return Task(number, client, self.state.version, self.state.model, weight, seed, self.state.clients.get(client))

    def _check(self, delivery: Delivery) -> None:
        numbers = [report.number for report in delivery.reports]
        if len(set(numbers)) < len(numbers) or not self.state.in_flight.keys() >= set(numbers):
            raise ValueError(f"tasks {numbers} include one that was never dispatched or is already delivered")
        size = len(self.state.model.weights)
        expected = (len(numbers), size) if self._pipeline.keeps_rows else (size,)
        if delivery.values.shape != expected:
            raise ValueError(f"expected updates of shape {expected}, not {tuple(delivery.values.shape)}")

    def _updates(self) -> Updates:
        tasks, reports = zip(*self._arrived, strict=True)
        weights = [task.weight for task in tasks]
        columns: dict[str, Any] = {
            "groups": self._groups,
            "clients": [task.client for task in tasks],
            "staleness": [self.state.version - task.version for task in tasks],
            "losses": [report.loss for report in reports],
            "steps": [report.steps for report in reports],
            "effective_steps": [report.effective_steps for report in reports],
        }
        first, *others = self._values
        if self._pipeline.keeps_rows:
            return Updates(torch.cat(self._values) if others else first, weights, **columns)
        summed_with = [self._pipeline.summing_weight(*pair) for pair in self._arrived]
        return Updates.from_sum(sum(others, first), weights, summed_with, **columns)

    def _apply(self, updates: Updates) -> dict[str, float]:
        pipeline, parts, model = self._pipeline, dict(self.state.parts), self.state.model
        figures = {"train_loss": float(np.dot(updates.weights.numpy(), [report.loss for _, report in self._arrived]))}
        for at, stage in enumerate(pipeline.stages):
            updates, parts[f"stage {at}"] = stage(updates, parts.get(f"stage {at}"))
        direction, parts["rule"] = pipeline.rule(updates, parts.get("rule"))
        if direction.shape != model.weights.shape:
            raise ValueError(f"the rule must return {len(model.weights)} values, not shape {tuple(direction.shape)}")
        weights, parts["server"] = pipeline.server(
            model.weights, direction.to(model.weights.dtype), parts.get("server")
        )
        if not np.isfinite(weights.numpy()).all():
            raise TrainingError(
                f"round {self.state.version + 1}: the server's step made the model non-finite; lower the server's rate"
            )
        self.state.model, self.state.parts = Snapshot(weights, self._mean_buffers()), parts
        return figures | updates.notes

    def _mean_buffers(self) -> Mapping[str, Tensor]:
        """The size-weighted mean of the clients' final values, for each buffer that any of them changed."""
        buffers = dict(self.state.model.buffers)
        for name in {name for _, report in self._arrived for name in report.buffers}:
            total, rows = torch.zeros_like(buffers[name], dtype=torch.float64), 0
            for task, report in self._arrived:
                size = int(self._sizes[task.client])
                total.add_(report.buffers.get(name, task.start.buffers[name]), alpha=size)
                rows += size
            buffers[name] = (total / rows).to(buffers[name].dtype)
        return buffers
