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

    def __call__(self, work: Workspace, state: Any) -> Any:
        lr, weights = self.rate(work), work.weights
        if not (self.momentum or self.weight_decay or self.proximal):
            for batch in self.batches(work):
                work.descend(weights, batch, lr, into=weights)
            return state
        velocity, carried, effective_steps = work.zeros(), 0.0, 0.0
        for batch in self.batches(work):
            work.blend(velocity, self.momentum, velocity)
            self.add_gradient(work, batch, into=velocity)
            if self.weight_decay:
                work.add_reached(velocity, self.weight_decay, weights)
            work.blend(weights, 1.0, weights, -lr, velocity)
            # The same recurrence for a constant gradient of 1 gives FedNova's count of steps.
            carried = self.momentum * carried + 1.0 - lr * self.proximal * effective_steps
            effective_steps += carried
        work.effective_steps = effective_steps
        return state
