"""q-FedAvg: Li et al., arXiv 1905.10497."""

from typing import Any

from pydantic import Field

from fedweave.core.local import LocalProgram
from fedweave.core.parts import Need, Stage
from fedweave.core.schedule import Schedule
from fedweave.core.updates import Updates

_LEAST_LOSS = 1e-10  # a loss of zero has no negative power


class QFedAvg(Stage):
    """q-FedAvg: clients weigh as their losses to the power `q`, and the step shrinks to match the steeper objective."""

    kind = "qfedavg"
    needs = Need.ROWS | Need.LOSSES
    q: float = Field(default=0.1, ge=0, description="0 weighs all clients equally; larger favours the worst served.")
    lipschitz: float | None = Field(default=None, gt=0, description="The loss's curvature L. Default: 1 / local rate.")

    def check(self, schedule: Schedule, local: LocalProgram) -> None:
        if not (self.lipschitz or local.rate_at(0)):
            raise ValueError(f"{local.title} does not state its learning rate, so set qfedavg's lipschitz")

    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]:
        losses, rate = updates.losses_for(self), 1 / self.lipschitz if self.lipschitz else updates.course.local_lr
        if not rate:
            raise ValueError("outside a run there is no local rate, so set qfedavg's lipschitz")
        if losses.min() < -_LEAST_LOSS:
            raise ValueError(
                f"qfedavg takes powers of the losses, so they cannot be negative, but one is {losses.min()}"
            )
        losses = losses.clip(_LEAST_LOSS)
        weights = updates.emphasis * (losses / losses[updates.emphasis > 0].max()).clip(max=1) ** self.q
        steepness = weights @ (self.q * updates.lengths() ** 2 / rate / losses) / weights.sum()
        return updates.replace(weights=weights, scale=updates.scale / (1 + steepness)), state
