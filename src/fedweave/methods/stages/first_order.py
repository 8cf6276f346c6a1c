"""First-order compensation (DC-ASGD, arXiv 1609.08326) and weight prediction (after DANA, arXiv 1907.11612)."""

from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from fedweave.core.flat import Snapshot
from fedweave.core.messages import Task
from fedweave.core.parts import Stage
from fedweave.core.stored import storable
from fedweave.core.updates import Updates


class FirstOrder(Stage):
    """Corrects a late update for the model's movement, with the update's square standing in for the curvature."""

    kind = "first-order"
    strength: float = Field(default=4.0, ge=0, description="λ in `Δ + λ Δ² (current - start)`.")

    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]:
        matrix, current = updates.matrix.clone(), updates.context.current
        for row, start, done in zip(matrix, updates.context.starts, updates.compensated.tolist(), strict=True):
            if start is not current and not done:
                row.addcmul_(row.square(), current.weights - start.weights, value=self.strength)
        return updates.replace(matrix=matrix, compensated=torch.ones(len(updates))), state


@storable
class _Forecast(NamedTuple):
    velocity: Tensor | None
    delays: dict[int, int]
    """The staleness of each client's last update."""


class WPred(FirstOrder):
    """Sends a slow client the model as predicted for its return, and corrects what remains to first order."""

    kind = "wpred"
    # At 0.9 the velocity follows single cohorts, and forty rounds of that diverge on skewed clients.
    smoothing: float = Field(
        default=0.99, ge=0, lt=1, description="The share of the model's velocity that carries over."
    )

    def send(self, task: Task, state: _Forecast | None) -> Snapshot:
        if state is None or state.velocity is None or not (ahead := task.delay or state.delays.get(task.client)):
            return task.start
        return Snapshot(task.start.weights.add(state.velocity, alpha=ahead), task.start.buffers)

    def __call__(self, updates: Updates, state: _Forecast | None = None) -> tuple[Updates, _Forecast]:
        state = state or _Forecast(None, {})
        state.delays.update(zip(updates.clients.tolist(), updates.staleness.tolist(), strict=True))
        return super().__call__(updates)[0], state

    def after_step(self, before: Tensor, after: Tensor, state: _Forecast) -> _Forecast:
        velocity = torch.zeros_like(before) if state.velocity is None else state.velocity
        return state._replace(velocity=velocity.lerp(after - before, 1 - self.smoothing))
