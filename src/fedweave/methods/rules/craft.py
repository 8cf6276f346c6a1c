"""CRAFT: Conflict-Resolved Aggregation for Federated Training, arXiv 2605.21317."""

from collections.abc import Callable
from itertools import count
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from scipy.linalg import cholesky, eigh, solve_triangular
from scipy.optimize import nnls
from torch import Tensor

from fedweave.core.parts import Rule
from fedweave.core.updates import Updates
from fedweave.methods.rules.hull import NEGLIGIBLE, cosines_of

_LONGEST = 5.0  # the reference has length 1, and so has a result for clients that roughly agree
_LARGEST_MULTIPLIERS = 1e6  # above this, the Gram matrix's rounding hides the result's length
_FIRST_RIDGE = 1e-4
_OVERSHOT = -0.1  # the clients' mean cosine with the last direction; chance alone keeps it nearer zero


class Craft(Rule):
    """Per layer, the direction nearest the last one that makes progress for every client.

    With `U` the updates at unit length, `p` their weights and `r` the last direction at unit length, it
    minimises `‖g - r‖` subject to `U g ≥ p` or `U g = p`. The state is the last direction.
    """

    kind = "craft"
    constraints: Literal["halfspace", "equality"] = Field(
        default="halfspace", description="`halfspace` asks for at least each client's share; `equality` for just that."
    )
    step: Literal["scaled", "unit"] = Field(
        default="scaled",
        description="`scaled` multiplies each layer by its clients' mean update norm; `unit` does not.",
    )
    restarts: bool = Field(
        default=True,
        description="Under `scaled`, a layer forgets its last direction once a step along it has overshot.",
    )

    @property
    def server_lr(self) -> float:
        return 1.0 if self.step == "scaled" else 0.1

    def direction(self, updates: Updates, state: Tensor | None) -> tuple[Tensor, Tensor]:
        last = torch.zeros_like(updates.matrix[0]) if state is None else torch.as_tensor(state).to(updates.matrix)
        products, weights = updates.products(last), updates.weights.numpy()
        may_restart = self.restarts and self.step == "scaled" and updates.course.steps > 0
        layers = [self._layer(*layer, weights, may_restart) for layer in zip(updates.grams(), products, strict=True)]
        of_rows, of_last, softened = zip(*layers, strict=True)
        direction = updates.combine(np.stack(of_rows))
        for group, factor in zip(updates.groups, of_last, strict=True):
            direction[group] += last[group].double() * factor  # the factor may lie outside float32's range
        updates.notes["softened_layers"] = sum(softened)
        return direction, direction

    def _layer(
        self, gram: np.ndarray, products: np.ndarray, weights: np.ndarray, may_restart: bool
    ) -> tuple[np.ndarray, float, bool]:
        """One layer's result as coefficients of the rows and of the last direction, and whether it was softened."""
        usable, norms, cosines = cosines_of(gram)
        if usable.sum() < 2:
            return usable.astype(float), 0.0, False
        shares = weights[usable] / weights[usable].sum()
        to_unit = products[-1] ** -0.5 if products[-1] else 0.0
        progress = products[:-1][usable] / norms * to_unit
        if may_restart and shares @ progress < _OVERSHOT:  # longer updates would make the next step longer still
            to_unit, progress = 0.0, np.zeros_like(progress)
        solve = (_halfspace if self.constraints == "halfspace" else _equality)(cosines, shares - progress)
        # Constraints that (nearly) contradict each other ask for a (nearly) infinite step. A ridge softens them.
        for attempt in count():
            multipliers = solve(_FIRST_RIDGE * 10 ** (attempt - 1) if attempt else 0.0)
            length_squared = bool(to_unit) + multipliers @ (2 * progress + cosines @ multipliers)
            if length_squared <= _LONGEST**2 and np.abs(multipliers).sum() <= _LARGEST_MULTIPLIERS:
                break
        size = shares @ norms if self.step == "scaled" else 1.0
        of_rows = np.zeros(len(weights))
        of_rows[usable] = size * multipliers / norms
        return of_rows, float(size * to_unit), attempt > 0


def _equality(cosines: np.ndarray, shortfall: np.ndarray) -> Callable[[float], np.ndarray]:
    """The least-squares multipliers, as a function of the ridge."""
    values, vectors = eigh(cosines)
    real = values > NEGLIGIBLE * values[-1]
    values, vectors = values[real], vectors[:, real]
    return lambda ridge: vectors @ (shortfall @ vectors / (values + ridge))


def _halfspace(cosines: np.ndarray, shortfall: np.ndarray) -> Callable[[float], np.ndarray]:
    """The dual's solution, by non-negative least squares on a Cholesky factor, as a function of the ridge."""
    rows = len(shortfall)

    def solve(ridge: float) -> np.ndarray:
        factor = cholesky(cosines + (ridge + rows * NEGLIGIBLE) * np.eye(rows))
        return nnls(factor, solve_triangular(factor, shortfall, trans="T"), maxiter=30 * rows)[0]

    return solve
