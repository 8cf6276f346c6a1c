"""One server step: from a batch of updates, through the stages, rule and optimizer, to the next model."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Report, Task
from fedweave.core.parts import Pipeline
from fedweave.core.replay import Replay
from fedweave.core.updates import Context, Updates


class Held(NamedTuple):
    """The usable part of a `Delivery`."""

    tasks: list[Task]
    reports: list[Report]
    values: Tensor


class Aggregator:
    def __init__(self, pipeline: Pipeline, groups: Sequence[slice], seed: int, replay: Replay | None) -> None:
        self._pipeline, self._groups, self._seed, self._replay = pipeline, groups, seed, replay

    def apply(
        self, batch: Sequence[Held], model: Snapshot, version: int, parts: Mapping[str, Any], in_use: Container[int]
    ) -> tuple[Snapshot, dict[str, Any], dict[str, float]]:
        """The next model, the parts' next states, and figures for the history."""
        pipeline, parts = self._pipeline, dict(parts)
        tasks, reports = [task for held in batch for task in held.tasks], [r for held in batch for r in held.reports]
        starts, versions = [task.start for task in tasks], [task.version for task in tasks]
        sizes = [report.rows for report in reports]
        context = Context(model, starts, version, versions, sizes, in_use, self._seed, self._replay)
        updates = self._updates(tasks, reports, [held.values for held in batch], context)
        figures = {"train_loss": float(np.dot(updates.weights.numpy(), [report.loss for report in reports]))}
        for at, stage in enumerate(pipeline.stages):
            updates, parts[f"stage {at}"] = stage(updates, parts.get(f"stage {at}"))
        if any(lateness := updates.lateness.tolist()):
            discounts = np.array([pipeline.discount(staleness) for staleness in lateness])
            updates = pipeline.schedule.discounted(updates, discounts)
        direction, parts["rule"] = pipeline.rule(updates, parts.get("rule"))
        if direction.shape != model.weights.shape:
            raise ValueError(f"the rule must return {len(model.weights)} values, not shape {tuple(direction.shape)}")
        stepped, parts["server"] = pipeline.server(
            model.weights, direction.to(model.weights.dtype), parts.get("server")
        )
        weights, parts["schedule"] = pipeline.schedule.merge(updates, stepped, parts.get("schedule"))
        if not np.isfinite(weights.numpy()).all():
            raise TrainingError(
                f"round {version + 1}: the server's step made the model non-finite; lower the server's rate"
            )
        for at, stage in enumerate(pipeline.stages):
            parts[f"stage {at}"] = stage.after_step(model.weights, weights, parts[f"stage {at}"])
        return Snapshot(weights, _mean_buffers(model, tasks, reports)), parts, figures | updates.notes

    def _updates(self, tasks: list[Task], reports: list[Report], values: list[Tensor], context: Context) -> Updates:
        weights = [self._pipeline.schedule.weight(report.rows) for report in reports]
        columns: dict[str, Any] = {
            "groups": self._groups,
            "clients": [task.client for task in tasks],
            "staleness": [task.staleness for task in tasks],
            "losses": [report.loss for report in reports],
            "steps": [report.steps for report in reports],
            "effective_steps": [report.effective_steps for report in reports],
            "context": context,
        }
        first, *others = values
        if self._pipeline.keeps_rows:
            return Updates(torch.cat(values) if others else first, weights, **columns)
        summed_with = list(map(self._pipeline.summing_weight, tasks, reports))
        return Updates.from_sum(sum(others, first), weights, summed_with, **columns)


def _mean_buffers(model: Snapshot, tasks: list[Task], reports: list[Report]) -> Mapping[str, Tensor]:
    """The size-weighted mean of the clients' final values, for each buffer that any of them changed."""
    buffers = dict(model.buffers)
    for name in {name for report in reports for name in report.buffers}:
        total = torch.zeros_like(buffers[name], dtype=torch.float64)
        for task, report in zip(tasks, reports, strict=True):
            total.add_(report.buffers.get(name, task.start.buffers[name]), alpha=report.rows)
        buffers[name] = (total / sum(report.rows for report in reports)).to(buffers[name].dtype)
    return buffers
