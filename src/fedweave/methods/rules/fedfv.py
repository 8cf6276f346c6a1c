"""FedFV: Wang et al., arXiv 2104.14937."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedweave.core.linalg import row_products, weighted_rows
from fedweave.core.parts import Need, Rule
from fedweave.core.updates import Updates
from fedweave.methods.rules.rescaling import as_long_as_mean

Past = list[tuple[Tensor, Tensor]]
"""The clients and updates of the last rounds, oldest first."""


class FedFv(Rule):
    """FedFV: updates are projected off those that they oppose, and the mean off those of absent clients."""

    kind = "fedfv"
    needs = Need.ROWS | Need.LOSSES
    keep: float = Field(default=0.1, ge=0, le=1, description="The share of clients, by highest loss, not projected.")
    memory: int = Field(default=1, ge=0, description="τ: the past rounds whose absent clients still count.")

    def direction(self, updates: Updates, state: Past | None) -> tuple[Tensor, Past]:
        gram, shares, past = updates.gram(), updates.emphasis, state or []
        order = np.lexsort((updates.clients.numpy(), updates.losses_for(self)))
        direction = updates.combine(shares @ _projected(gram, order, int(round(self.keep * len(order), 6))))
        for at, (clients, matrix) in enumerate(past):
            since = torch.cat([updates.clients, *(later for later, _ in past[at + 1 :])])
            direction = _off_opposed(direction, matrix, ~torch.isin(clients, since).numpy())
        past = [*past, (updates.clients, updates.matrix.clone())][-self.memory :] if self.memory else []
        return as_long_as_mean(direction, gram, shares), past


def _projected(gram: np.ndarray, order: np.ndarray, kept: int) -> np.ndarray:
    """Each projected update as coefficients of the original ones."""
    coefficients, movable = np.eye(len(gram)), np.ones(len(gram), bool)
    movable[order[len(order) - kept :]] = False
    for other in order[gram.diagonal()[order] > 0]:
        overlap = np.minimum(coefficients @ gram[other], 0) * movable
        overlap[other] = 0
        coefficients[:, other] -= overlap / gram[other, other]
    return coefficients


def _off_opposed(direction: Tensor, matrix: Tensor, absent: np.ndarray) -> Tensor:
    if not absent.any():
        return direction
    whole = [slice(0, len(direction))]
    opposed = absent & (row_products(matrix, whole, direction)[0][0] < 0)
    if not opposed.any():
        return direction
    total = weighted_rows(matrix, whole, [opposed.astype(np.float32)]).double()
    return (direction - total * (total @ direction.double() / (total @ total))).to(direction.dtype)
