"""FedBN: Li et al., arXiv 2102.07623."""

import warnings
from typing import Self

from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedweave.core.flat import Snapshot
from fedweave.core.workspace import Workspace
from fedweave.methods.local.anatomy import require_modules
from fedweave.methods.local.sgd import LocalSgd

Own = tuple[dict[int, Tensor], dict[str, Tensor]]
"""A client's own parameters, by where they start in the vector, and its own buffers."""


class FedBn(LocalSgd):
    """Each client keeps its own BatchNorm layers from turn to turn, and is scored with them.

    The global model gets their mean, for clients that have not trained yet.
    """

    kind = "fedbn"
    layers: tuple[str, ...] | None = Field(
        default=None, description="The modules that each client keeps. Default: every BatchNorm."
    )

    def fitted(self, model: nn.Module, x: Tensor, y: Tensor) -> Self:
        norms = tuple(name for name, module in model.named_modules() if isinstance(module, _BatchNorm))
        if not (layers := require_modules(model, norms if self.layers is None else self.layers)):
            warnings.warn("the model has no BatchNorm for clients to keep, so fedbn trains as FedAvg", stacklevel=2)
        return self.model_copy(update={"layers": layers})

    def __call__(self, work: Workspace, state: Own | None) -> Own | None:
        if not self.layers:
            return super().__call__(work, None)
        if state:
            work.load(_with_own(work.save(work.start), state), work.weights)
            work.load_buffers(state[1])
        super().__call__(work, None)
        weights, kept = work.tensor(work.weights), tuple(f"{layer}." for layer in self.layers)
        own = {slot.span.start: weights[slot.span].clone() for slot in work.view.slots if slot.name.startswith(kept)}
        return own, {name: buffer for name, buffer in work.save_buffers().items() if name.startswith(kept)}

    def personal(self, model: Snapshot, state: Own) -> Snapshot:
        return Snapshot(_with_own(model.weights.clone(), state), {**model.buffers, **state[1]})


def _with_own(weights: Tensor, state: Own) -> Tensor:
    for start, values in state[0].items():
        weights[start : start + len(values)] = values
    return weights
