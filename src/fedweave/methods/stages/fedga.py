"""FedGA: Zhang et al., Federated Domain Generalization with Generalization Adjustment, CVPR 2023."""

import numpy as np
from pydantic import Field

from fedweave.core.parts import Stage
from fedweave.core.updates import Updates

Memory = tuple[np.ndarray, np.ndarray]
"""For all clients: their weights, and the held-out loss of their last local model."""


class FedGa(Stage):
    """FedGA: weight moves to the clients for which the global model falls furthest behind their own last one."""

    kind, only_weighs = "fedga", True
    step: float = Field(default=0.2, ge=0, description="The largest change to a weight, relative to the mean weight.")
    validation_share: float = Field(
        default=0.1, gt=0, lt=1, description="The share of each client's training rows that measures the gap."
    )

    @property
    def held_out(self) -> float:
        return self.validation_share

    def __call__(self, updates: Updates, state: Memory | None = None) -> tuple[Updates, Memory]:
        if updates.validation is None:
            raise ValueError("fedga needs losses on held-out rows; pass Updates(..., validation=...)")
        (before, after), places, everyone = updates.validation.numpy().T, updates.places, len(updates.course.population)
        weights, own = (each.copy() for each in state or (np.full(everyone, 1 / everyone), np.full(everyone, np.nan)))
        gaps = np.nan_to_num(before - own[places], nan=0, posinf=0, neginf=0)  # a first turn has no gap
        if gaps.any():
            held = weights[places].sum()  # the participants share out only what they hold
            step = self.step / len(places) * (1 - updates.course.progress)
            moved = (weights[places] / (held or 1) + step * gaps / abs(gaps).max()).clip(0, 1)
            if moved.any():
                weights[places] = held * moved / moved.sum()
        own[places] = after
        shares = weights[places] * updates.emphasis
        return updates.replace(weights=shares) if shares.any() else updates.replace(scale=0.0), (weights, own)
