"""FedNova: Wang et al., arXiv 2007.07481."""

from typing import Any

from fedweave.core.messages import Report, Task
from fedweave.core.parts import Need, Stage
from fedweave.core.updates import Updates


class FedNova(Stage):
    """Removes the extra pull of clients that take more steps: the mean becomes `(Σ p s) Σ p g / s`."""

    kind = "fednova"
    needs = Need.SUM_ONLY

    def row_factor(self, task: Task, report: Report) -> float:
        return 1 / report.effective_steps

    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]:
        steps = updates.effective_steps
        if steps is None or not (steps > 0).all():
            raise ValueError(f"FedNova needs a positive number of steps for every row, but has {steps}")
        per_step = updates.weights / steps
        scale = updates.scale * float(per_step.sum() * (updates.weights @ steps))
        return updates.replace(weights=per_step, scale=scale), state
