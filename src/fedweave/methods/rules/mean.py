"""The weighted mean."""

from typing import Any

from torch import Tensor

from fedweave.core.parts import Need, Rule
from fedweave.core.updates import Updates


class Mean(Rule):
    """FedAvg's weighted mean of the updates."""

    kind = "mean"
    needs = Need.SUM_ONLY

    def direction(self, updates: Updates, state: Any) -> tuple[Tensor, Any]:
        return updates.mean(), state
