"""Discounting late updates."""

from typing import Any

from pydantic import Field

from fedweave.core.messages import Report, Task
from fedweave.core.parts import Need, Stage
from fedweave.core.updates import Updates
from fedweave.methods.staleness import halving, polynomial


class StalenessWeights(Stage):
    """Multiplies late updates by `2^(-staleness / half_life)`, in place of the schedule's own discount."""

    kind = "staleness-weights"
    needs = Need.SUM_ONLY
    replaces_discount = True
    half_life: float = Field(default=20.0, gt=0, description="The staleness at which an update counts half.")
    exponent: float | None = Field(default=None, ge=0, description="Use `(1 + staleness)^-exponent` instead.")

    def row_factor(self, task: Task, report: Report) -> float:
        return self._factor(task.staleness)

    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]:
        return updates.discounted([self._factor(staleness) for staleness in updates.lateness.tolist()]), state

    def _factor(self, staleness: int) -> float:
        return halving(staleness, self.half_life) if self.exponent is None else polynomial(staleness, self.exponent)
