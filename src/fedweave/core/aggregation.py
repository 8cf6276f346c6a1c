"""One server step: from a batch of updates, through the stages, rule and optimizer, to the next model."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedweave.core.conflict import conflict
from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.linalg import is_finite
from fedweave.core.messages import Report, Task
from fedweave.core.parts import Need, Screen, paired
from fedweave.core.pipeline import Pipeline
from fedweave.core.replay import Replay
from fedweave.core.stored import storable
from fedweave.core.updates import Context, Course, Updates


@storable
class Held(NamedTuple):
    """The usable part of a `Delivery`."""

    tasks: list[Task]
    reports: list[Report]
    values: Tensor


class Released(NamedTuple):
    """All that a server learns of a step's updates where they are hidden."""

    mean: Tensor
    buffers: Mapping[str, Tensor]


class Aggregator:
    def __init__(
        self,
        pipeline: Pipeline,
        layers: Mapping[str, slice],
        seed: int,
        replay: Replay | None,
        population: np.ndarray,
        rounds: int | None,
    ) -> None:
        self._pipeline, self._layers, self._seed, self._replay = pipeline, layers, seed, replay
        self._population, self._rounds = population, rounds

    def apply(
        self, batch: Sequence[Held], model: Snapshot, version: int, parts: Mapping[str, Any], in_use: Container[int]
    ) -> tuple[Snapshot, dict[str, Any], dict[str, float]]:
        """The next model, the parts' next states, and figures for the history."""
        pipeline = self._pipeline
        tasks, reports = [task for held in batch for task in held.tasks], [r for held in batch for r in held.reports]
        starts, versions = [task.start for task in tasks], [task.version for task in tasks]
        sizes = [report.rows for report in reports]
        context = Context(model, starts, version, versions, sizes, in_use, self._seed, self._replay)
        sent = updates = self._updates(tasks, reports, [held.values for held in batch], context)
        loss = float(np.dot(updates.weights.numpy(), [report.loss for report in reports]))
        figures = {} if pipeline.is_differential else {"train_loss": loss}
        if pipeline.screens:
            updates = updates.replace(weights=updates.weights.numpy() * np.array([task.factor for task in tasks]))
        weights, parts, notes = self._step(updates, model, version, parts)
        if pipeline.measures_conflict:
            figures |= conflict(sent, model.weights - weights, list(self._layers))
        return Snapshot(weights, _mean_buffers(model, tasks, reports)), parts, with_notes(figures, notes)

    def apply_released(
        self, released: Released, model: Snapshot, version: int, parts: Mapping[str, Any]
    ) -> tuple[Snapshot, dict[str, Any], dict[str, float]]:
        """The parts get the mean as the one fresh row of a batch, so that whatever they do keeps its privacy."""
        context = Context(model, [model], version, [version], [1], seed=self._seed)
        groups, course = list(self._layers.values()), self._course(version)
        updates = Updates(released.mean[None], groups=groups, course=course, context=context)
        weights, parts, notes = self._step(updates, model, version, parts)
        return Snapshot(weights, released.buffers), parts, notes

    def _step(
        self, updates: Updates, model: Snapshot, version: int, parts: Mapping[str, Any]
    ) -> tuple[Tensor, dict[str, Any], dict[str, float]]:
        pipeline, parts = self._pipeline, dict(parts)
        for at, stage in enumerate(pipeline.stages):
            if not isinstance(stage, Screen):
                result = stage(updates, parts.get(f"stage {at}"))
                updates, parts[f"stage {at}"] = paired(stage, result, Updates)
        if any(lateness := updates.lateness.tolist()):
            discounts = np.array([pipeline.discount(staleness) for staleness in lateness])
            updates = pipeline.schedule.discounted(updates, discounts)
        direction, parts["rule"] = pipeline.rule(updates, parts.get("rule"))
        stepped, parts["server"] = pipeline.server(model.weights, direction.to(model.weights), parts.get("server"))
        weights, parts["schedule"] = pipeline.schedule.merge(updates, stepped, parts.get("schedule"))
        if not is_finite(weights):
            raise TrainingError(
                f"round {version + 1}: the server's step made the model non-finite; lower the server's rate"
            )
        for at, stage in enumerate(pipeline.stages):
            parts[f"stage {at}"] = stage.after_step(model.weights, weights, parts.get(f"stage {at}"))
        return weights, parts, updates.notes

    def _course(self, version: int) -> Course:
        progress = min(version / self._rounds, 1.0) if self._rounds else 0.0
        return Course(self._population, progress, self._pipeline.local.rate_at(version), version)

    def _updates(self, tasks: list[Task], reports: list[Report], values: list[Tensor], context: Context) -> Updates:
        pipeline, version = self._pipeline, context.version
        weights = [pipeline.schedule.weight(report.rows) for report in reports]
        measured = [task.answer for task in tasks if task.answer] if pipeline.needs(Need.LOSSES) else reports
        columns: dict[str, Any] = {
            "groups": list(self._layers.values()),
            "clients": [task.client for task in tasks],
            "staleness": [task.staleness for task in tasks],
            "losses": [each.loss for each in measured],
            "validation": [report.validation for report in reports] if pipeline.held_out else None,
            "course": self._course(version),
            "steps": [report.steps for report in reports],
            "effective_steps": [report.effective_steps for report in reports],
            "context": context,
        }
        first, *others = values
        if pipeline.keeps_rows:
            return Updates(torch.cat(values) if others else first, weights, **columns)
        summed_with = list(map(pipeline.summing_weight, tasks, reports, strict=True))
        return Updates.from_sum(sum(others, first), weights, summed_with, **columns)


def with_notes(figures: dict[str, Any], notes: Mapping[str, Any], reserved: Iterable[str] = ()) -> dict[str, Any]:
    if taken := notes.keys() & {*figures, *reserved}:
        raise ValueError(f"the history already has a column {min(taken)!r}, so a part's note needs another name")
    return figures | dict(notes)


def _mean_buffers(model: Snapshot, tasks: list[Task], reports: list[Report]) -> Mapping[str, Tensor]:
    """The size-weighted mean of the clients' final values, for each buffer that any of them changed."""
    buffers = dict(model.buffers)
    for name in {name for report in reports for name in report.buffers}:
        total = torch.zeros_like(buffers[name], dtype=torch.float64)
        for task, report in zip(tasks, reports, strict=True):
            total.add_(report.buffers.get(name, task.start.buffers[name]), alpha=report.rows)
        buffers[name] = (total / sum(report.rows for report in reports)).to(buffers[name].dtype)
    return buffers
