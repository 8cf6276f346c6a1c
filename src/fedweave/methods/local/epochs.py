"""What local programs that pass over a client's data have in common."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveInt

from fedweave.core.local import LocalProgram
from fedweave.core.workspace import Batch, Vector, Workspace


class LocalEpochs(LocalProgram):
    """Shuffled passes over the client's rows."""

    lr: float = Field(default=0.05, gt=0, description="The local learning rate.")
    lr_decay: float = Field(default=1.0, gt=0, le=1, description="Multiplies the rate every `lr_decay_every` rounds.")
    lr_decay_every: int = Field(default=1, ge=1, description="Rounds between two decays of the rate.")
    batch_size: PositiveInt | Literal["full"] = Field(default=20, description='Rows per step, or `"full"` for all.')
    epochs: int = Field(default=1, ge=1, description="Passes over the client's rows per turn.")
    proximal: float = Field(default=0.0, ge=0, description="FedProx's μ: adds `μ/2 ‖w - w_global‖²` to the loss.")

    def rate_at(self, version: int) -> float:
        return self.lr * self.lr_decay ** (version // self.lr_decay_every)

    def batches(self, work: Workspace, epochs: int | None = None) -> Iterator[Batch]:
        return work.batches(None if self.batch_size == "full" else self.batch_size, epochs or self.epochs)


def add_pull(work: Workspace, strength: float, weights: Vector, into: Vector) -> None:
    """Add the gradient of `strength/2 ‖weights - start‖²` to `into`."""
    if strength:
        work.blend(into, 1.0, into, strength, weights)
        work.blend(into, 1.0, into, -strength, work.start)
