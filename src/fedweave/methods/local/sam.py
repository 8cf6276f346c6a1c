"""FedSAM: Qu et al., arXiv 2206.02618."""

import math
from typing import Any

from pydantic import Field

from fedweave.core.workspace import Batch, Vector, Workspace
from fedweave.methods.local.sgd import LocalSgd


class FedSam(LocalSgd):
    """Sharpness-aware SGD: each step takes the gradient at a point `rho` uphill, on the same batch."""

    kind, reads_values = "fedsam", True
    rho: float = Field(default=0.1, ge=0, description="How far uphill the second gradient is taken.")
    max_norm: float = Field(default=10.0, gt=0, description="Longer gradients are shortened to this.")

    def __call__(self, work: Workspace, state: Any) -> Any:
        gradient, uphill = work.zeros(), work.zeros()

        def descend(weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
            work.descend(weights, batch, -1.0, gradient)
            work.blend(uphill, 1.0, weights, self.rho / (work.length(gradient) + 1e-7), gradient)
            work.clear(gradient)
            with work.aside():
                work.descend(uphill, batch, -1.0, gradient)
            length = work.length(gradient)  # one that overflows has diverged, and must not pass as a step of zero
            share = self.max_norm / max(length, self.max_norm) if length < math.inf else math.nan
            work.blend(into, 1.0, into, -lr * share, gradient)
            work.clear(gradient)

        work.effective_steps = self.train(work, work.weights, self.proximal, descend)
        return state
