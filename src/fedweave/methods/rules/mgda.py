"""FedMGDA+: Hu et al., arXiv 2006.11489."""

from typing import Any, Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from fedweave.core.parts import Rule
from fedweave.core.updates import Updates
from fedweave.methods.rules.hull import coordinates, cosines_of, nearest_in_box


class FedMgda(Rule):
    """FedMGDA+: the shortest mix of the updates at unit length, with each share within `epsilon` of its weight."""

    kind = "fedmgda"
    epsilon: float = Field(default=0.1, ge=0, le=1, description="0 keeps the weights, and 1 ignores them.")
    step: Literal["scaled", "unit"] = Field(
        default="scaled", description="`scaled` multiplies the mix by the clients' mean update norm; `unit` does not."
    )

    def direction(self, updates: Updates, state: Any) -> tuple[Tensor, Any]:
        usable, lengths, cosines = cosines_of(updates.gram())
        factors = np.zeros(len(updates))
        if usable.any():
            weights = updates.weights.numpy()[usable] / updates.weights.numpy()[usable].sum()
            shares = nearest_in_box(coordinates(cosines), (weights - self.epsilon).clip(0), weights + self.epsilon)
            factors[usable] = shares / lengths * (weights @ lengths if self.step == "scaled" else 1.0)
        return updates.combine(factors), state
