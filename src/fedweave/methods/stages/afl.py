"""Agnostic federated learning: Mohri et al., arXiv 1902.00146."""

import numpy as np
from pydantic import Field

from fedweave.core.parts import Need, Stage
from fedweave.core.updates import Updates


class Afl(Stage):
    """AFL: weights over all clients, which climb toward the mix that has the highest loss. They are the state."""

    kind, only_weighs = "afl", True
    needs = Need.ROWS | Need.LOSSES
    lr: float = Field(default=0.01, ge=0, description="Each participant's weight grows by this times its loss.")

    def __call__(self, updates: Updates, state: np.ndarray | None = None) -> tuple[Updates, np.ndarray]:
        places, everyone = updates.places, len(updates.course.population)
        climbed = np.full(everyone, 1 / everyone) if state is None else state.copy()
        np.add.at(climbed, places, self.lr * updates.losses_for(self) * (updates.emphasis > 0))
        mix = _onto_simplex(climbed)
        weights = mix[places] * updates.emphasis
        return updates.replace(weights=weights) if weights.any() else updates.replace(scale=0.0), mix


def _onto_simplex(values: np.ndarray) -> np.ndarray:
    """The nearest point that is nowhere negative and sums to 1."""
    excess = (np.sort(values)[::-1].cumsum() - 1) / np.arange(1, len(values) + 1)
    return np.maximum(values - excess.max(), 0)
