"""Superquantile aggregation (Simplicial-FL): Pillutla et al., arXiv 2112.09429."""

import warnings
from typing import Literal

import numpy as np
from pydantic import Field

from fedweave.core.parts import Screen
from fedweave.core.updates import PerRow

_ROUNDING = 1e-12  # without it, one more client would get a weight near 1e-16, and would train


class Superquantile(Screen):
    """Only the worst-served share `theta` of each cohort trains, which minimises their mean loss."""

    kind = "superquantile"
    theta: float = Field(default=0.5, gt=0, le=1, description="The tail's share of the cohort. 1 is FedAvg.")
    boundary: Literal["exact", "filter"] = Field(
        default="exact", description="`exact` takes part of the client at the tail's edge; the paper's `filter` all."
    )
    shares: Literal["rows", "equal"] = Field(default="rows", description="What a client's share of the cohort is.")

    def weigh(self, losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.theta < 1 and self.theta * (cohort := np.count_nonzero(weights)) < 2:
            warnings.warn(f"theta {self.theta:g} of {cohort} clients lets about one steer each round", stacklevel=2)
        shares = weights if self.shares == "rows" else (weights > 0).astype(np.float64)
        return _tail_weights(losses, shares / shares.sum(), self.theta, self.boundary == "filter")


def superquantile(values: PerRow, theta: float, weights: PerRow | None = None) -> float:
    """The weighted mean of the largest values, which together hold the share `theta` of the weights."""
    losses = np.asarray(values, np.float64)
    shares = np.ones(losses.shape) if weights is None else np.asarray(weights, np.float64)
    if not 0 < theta <= 1:
        raise ValueError(f"theta must be above 0 and at most 1, not {theta}")
    if losses.ndim != 1 or not len(losses) or shares.shape != losses.shape:
        raise ValueError(f"expected a list of values and a weight for each, not shapes {losses.shape}, {shares.shape}")
    if not (np.isfinite(losses).all() and shares.min() >= 0 and 0 < shares.sum() < np.inf):
        raise ValueError("values and weights must be finite, and the weights not negative and not all zero")
    return float(_tail_weights(losses, shares / shares.sum(), theta, False) @ losses)


def _tail_weights(losses: np.ndarray, shares: np.ndarray, theta: float, whole: bool) -> np.ndarray:
    """Clients with equal losses are taken together, so that their order does not matter."""
    _, group = np.unique(-losses, return_inverse=True)
    held = np.bincount(group, shares)
    left = theta - np.concatenate([[0], held.cumsum()[:-1]])
    if whole or theta == 1:
        taken = (left >= -_ROUNDING).astype(np.float64)
    else:
        taken = np.divide(np.minimum(left, held), held, out=np.zeros(len(held)), where=held > 0)
        taken[left <= _ROUNDING * theta] = 0
    weights = taken[group] * shares
    return weights / weights.sum()
