"""Local SGD."""

from collections.abc import Callable
from typing import Any

from pydantic import Field

from fedweave.core.workspace import Batch, Vector, Workspace
from fedweave.methods.local.epochs import LocalEpochs, add_pull

Descend = Callable[[Vector, Batch, float, Vector], None]
"""Like `Workspace.descend`, with any notion of the gradient."""


class LocalSgd(LocalEpochs):
    """The steps of `torch.optim.SGD`, with the momentum starting from zero on every turn."""

    kind = "sgd"
    momentum: float = Field(default=0.0, ge=0, lt=1, description="The share of the last step that carries over.")
    weight_decay: float = Field(default=0.0, ge=0, description="Adds this multiple of the weights to the gradient.")
    scale_short_batches: bool = Field(
        default=False, description="A batch with n of `batch_size` rows takes n / `batch_size` of the rate."
    )

    def __call__(self, work: Workspace, state: Any) -> Any:
        work.effective_steps = self.train(work, work.weights, self.proximal, work.descend)
        return state

    def train(self, work: Workspace, weights: Vector, pull: float, descend: Descend) -> float:
        """Train `weights`, pulled toward the start. Returns the plain SGD steps that this amounts to."""
        rate = self.rate_at(work.version)
        nominal = self.batch_size if self.scale_short_batches and self.batch_size != "full" else 0
        velocity = work.zeros() if self.momentum or self.weight_decay else None
        held = work.zeros() if pull and velocity is None else None
        carried = effective_steps = 0.0
        for batch in self.batches(work):
            share = batch.size / nominal if nominal else 1.0
            if velocity is not None:
                work.blend(velocity, self.momentum, velocity)
                descend(weights, batch, -1.0, velocity)
                add_pull(work, pull, weights, velocity)
                if self.weight_decay:
                    work.add_reached(velocity, self.weight_decay, weights)
                work.blend(weights, 1.0, weights, -share * rate, velocity)
            elif held is not None:
                work.blend(held, 1.0, weights, -1.0, work.start)
                descend(weights, batch, share * rate, weights)
                work.blend(weights, 1.0, weights, -share * rate * pull, held)
            else:
                descend(weights, batch, share * rate, weights)
            # The same recurrence for a constant gradient of 1 gives FedNova's count of steps.
            carried = self.momentum * carried + 1.0 - rate * pull * effective_steps
            effective_steps += share * carried
        return effective_steps
