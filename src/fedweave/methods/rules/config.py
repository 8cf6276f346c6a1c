"""ConFIG: Liu et al., arXiv 2408.11104."""

from typing import Any

import numpy as np
from scipy.linalg import pinvh
from torch import Tensor

from fedweave.core.parts import Rule
from fedweave.core.updates import Updates
from fedweave.methods.rules.hull import NEGLIGIBLE, cosines_of


class ConFig(Rule):
    """ConFIG: the direction at the same angle to every update, as long as their mean projection on it."""

    kind = "config"

    def direction(self, updates: Updates, state: Any) -> tuple[Tensor, Any]:
        usable, lengths, cosines = cosines_of(updates.gram())
        factors = np.zeros(len(updates))
        if usable.any():
            mix = pinvh(cosines, rtol=NEGLIGIBLE).sum(1)
            projections = cosines @ mix
            if (squared_length := mix @ projections) > NEGLIGIBLE:  # opposed updates leave no direction
                factors[usable] = mix / lengths * (updates.emphasis[usable] * lengths @ projections) / squared_length
        return updates.combine(factors), state
