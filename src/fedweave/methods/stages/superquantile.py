"""Superquantile aggregation (Simplicial-FL): Pillutla et al., arXiv 2112.09429."""

import math
import warnings
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedweave.core.parts import Screen
from fedweave.core.updates import PerRow
from fedweave.privacy.quantile import Histogram

_ROUNDING = 1e-12  # without it, one more client would get a weight near 1e-16, and would train


class Superquantile(Screen):
    """Only the worst-served share `theta` of each cohort trains, which minimises their mean loss."""

    kind = "superquantile"
    theta: float = Field(default=0.5, gt=0, le=1, description="The tail's share of the cohort. 1 is FedAvg.")
    boundary: Literal["exact", "filter"] = Field(
        default="exact", description="`exact` takes part of the client at the tail's edge; the paper's `filter` all."
    )
    shares: Literal["rows", "equal"] = Field(default="rows", description="What a client's share of the cohort is.")
    loss_bound: float | None = Field(
        default=None, gt=0, description="Under privacy, the top of the losses' histogram. Default: 2 ln(classes)."
    )
    bins: int = Field(default=32, ge=2, le=4096, description="Of that histogram; a power of two for a tree.")
    histogram: Literal["tree", "flat"] = Field(
        default="tree", description="`tree` also counts runs of bins, so that a tail's count has less noise."
    )
    noise_ratio: float = Field(
        default=3.0, ge=0.01, le=1e3, description="Its noise multiplier over the updates'. 3 spends a tenth on it."
    )

    @model_validator(mode="after")
    def _tree_is_whole(self) -> Self:
        if self.histogram == "tree" and self.bins.bit_count() != 1:
            raise ValueError(f"a tree needs a power of two as its bins, not {self.bins}")
        return self

    def histogram_for(self, classes: int) -> Histogram:
        """`classes` is 0 unless the loss is cross-entropy. The bound must not be read off clients' losses."""
        if not (self.loss_bound or classes > 1):
            raise ValueError("under privacy, superquantile sees losses as a histogram; set its loss_bound to their top")
        return Histogram(self.histogram, self.bins, self.loss_bound or 2 * math.log(classes))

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
