"""A client's defence against the inversion of its update."""

import math

import torch
from pydantic import Field

from fedweave.core.local import Upload
from fedweave.core.workspace import Workspace


class Sparsify(Upload):
    """The client sends only its update's largest values, optionally with noise. That guarantees no privacy."""

    kind = "sparsify"
    share: float = Field(default=0.95, ge=0, lt=1, description="The share of the values that is left out.")
    noise: float = Field(
        default=0.0, ge=0, description="Gaussian noise on the values sent, as a multiple of their root mean square."
    )

    def values_sent(self, size: int) -> int:
        return max(math.ceil(round((1 - self.share) * size, 6)), 1)

    def __call__(self, work: Workspace) -> None:
        weights, start = work.tensor(work.weights), work.tensor(work.start)
        change = weights - start
        largest = change.abs().topk(self.values_sent(len(change)), sorted=False).indices
        kept = change[largest]
        if self.noise:
            draws = torch.from_numpy(work.random("upload noise").standard_normal(len(kept))).to(kept)
            kept += self.noise * kept.square().mean().sqrt() * draws * (kept != 0)  # unused parameters stay
        weights.copy_(start).index_add_(0, largest, kept)
