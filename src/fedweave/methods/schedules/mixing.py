"""FedAsync: Xie et al., arXiv 1903.03934."""

from typing import Any, Self

import numpy as np
from pydantic import Field
from torch import Tensor

from fedweave.core.updates import Updates
from fedweave.methods.schedules.concurrent import Concurrent

_USUAL_CONCURRENCY = 10  # every arrival is a step, so staleness is about the concurrency


class Async(Concurrent):
    """Every client's model is mixed into the global one as it arrives."""

    kind = "async"
    concurrency: int | None = Field(
        default=None, ge=1, description="The most clients that train at once. Default: 10, or all if that is fewer."
    )
    mixing: float = Field(default=0.6, gt=0, le=1, description="The share of the mix that a fresh model gets.")

    def fitted(self, has_data: np.ndarray) -> Self:
        clients = int(has_data.sum())
        return self.model_copy(update={"concurrency": self.concurrency or min(_USUAL_CONCURRENCY, clients)})

    def merge(self, updates: Updates, stepped: Tensor, state: Any) -> tuple[Tensor, Any]:
        discounted = updates.from_starts(stepped, updates.scale)  # the scale of a single row is its discount
        return updates.context.current.weights.lerp(discounted, self.mixing), state
