"""Local SGD."""

from typing import Any

from pydantic import Field

from fedweave.core.workspace import Workspace
from fedweave.methods.local.epochs import LocalEpochs


class LocalSgd(LocalEpochs):
    """The steps of `torch.optim.SGD`, with the momentum starting from zero on every turn."""

    kind = "sgd"
    momentum: float = Field(default=0.0, ge=0, lt=1, description="The share of the last step that carries over.")
    weight_decay: float = Field(default=0.0, ge=0, description="Adds this multiple of the weights to the gradient.")
    scale_short_batches: bool = Field(
        default=False, description="A batch with n of `batch_size` rows takes n / `batch_size` of the rate."
    )

    def __call__(self, work: Workspace, state: Any) -> Any:
        rate, weights = self.rate(work), work.weights
        nominal = self.batch_size if self.scale_short_batches and self.batch_size != "full" else 0
        velocity = work.zeros() if self.momentum or self.weight_decay or self.proximal else None
        carried = effective_steps = 0.0
        for batch in self.batches(work):
            share = batch.size / nominal if nominal else 1.0
            if velocity is None:
                work.descend(weights, batch, share * rate, into=weights)
            else:
                work.blend(velocity, self.momentum, velocity)
                self.add_gradient(work, batch, into=velocity)
                if self.weight_decay:
                    work.add_reached(velocity, self.weight_decay, weights)
                work.blend(weights, 1.0, weights, -share * rate, velocity)
            # The same recurrence for a constant gradient of 1 gives FedNova's count of steps.
            carried = self.momentum * carried + 1.0 - rate * self.proximal * effective_steps
            effective_steps += share * carried
        work.effective_steps = effective_steps
        return state
