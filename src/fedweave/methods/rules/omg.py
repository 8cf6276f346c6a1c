"""FedOMG: Federated Domain Generalization with Data-free On-server Matching Gradient, arXiv 2501.14653."""

from functools import cache
from typing import Any

import numpy as np
from pydantic import Field
from scipy.optimize import brentq
from torch import Tensor

from fedweave.core.parts import Rule
from fedweave.core.updates import Updates
from fedweave.methods.rules.hull import coordinates, nearest_in_hull

_SMALLEST_RADIUS = 1e-7  # of the longest update; the Gram matrix's rounding hides anything shorter
_LONGEST_REACH = 1e4
_CLOSE_ENOUGH = 1e-10


class Omg(Rule):
    """FedOMG: near the mean, the direction that best serves the client that it serves worst.

    With `g` the weighted mean, it maximises `min_i g_i·d` subject to `‖d - g‖ ≤ kappa ‖g‖`. Where several directions
    tie, it takes the one nearest `g`.
    """

    kind = "omg"
    kappa: float = Field(default=0.5, ge=0, le=1e6, description="How far it may stray, relative to the mean's length.")

    def direction(self, updates: Updates, state: Any) -> tuple[Tensor, Any]:
        gram, weights = updates.gram(), updates.weights.numpy()
        points = coordinates(gram / (gram.diagonal().max() or 1.0))
        mean = points @ weights
        radius = self.kappa * float(np.linalg.norm(mean))
        return updates.combine(weights + (_correction(points, mean, radius) if radius > _SMALLEST_RADIUS else 0)), state


def _correction(points: np.ndarray, mean: np.ndarray, radius: float) -> np.ndarray:
    """The answer is the shortest point in the hull of `mean + reach * points` that lies `radius` from the mean.

    Its squared distance from the mean rises with `reach²`, linearly while the same points are in use, so a secant
    method needs only a few steps.
    """

    @cache
    def at(squared_reach: float) -> np.ndarray:
        reach = radius * squared_reach**0.5
        return reach * nearest_in_hull((mean[:, None] + reach * points) / (1 + reach))

    def excess(squared_reach: float) -> float:
        found = float(np.linalg.norm(points @ at(squared_reach)) / radius) ** 2 - 1
        return found if abs(found) > _CLOSE_ENOUGH else 0.0

    if excess(farthest := _LONGEST_REACH**2) <= 0:  # zero lies in the hull of the updates
        return at(farthest)
    return at(1.0 if excess(1.0) >= 0 else brentq(excess, 1.0, farthest, rtol=1e-12, maxiter=200))
