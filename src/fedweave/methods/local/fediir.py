"""FedIIR: Guo et al., Out-of-Distribution Generalization of Federated Learning via Implicit Invariant Relationships."""

from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn

from fedweave.core.local import Shared
from fedweave.core.messages import Task
from fedweave.core.workspace import Workspace
from fedweave.methods.local.anatomy import classifier_of
from fedweave.methods.local.sgd import LocalSgd


class FedIir(LocalSgd):
    """Each client's gradient for the classifier is pulled toward a moving mean of all clients'."""

    kind = "fediir"
    penalty: float = Field(default=1e-3, ge=0, description="β: multiplies the squared distance of the two gradients.")
    smoothing: float = Field(default=0.95, ge=0, lt=1, description="The share of the mean gradient that carries over.")
    classifier: str | None = Field(default=None, description="The name of a `Linear`. Default: the last to run.")

    def fitted(self, model: nn.Module, x: Tensor, y: Tensor) -> Self:
        fitted = self.model_copy(update={"classifier": classifier_of(model, x, self.classifier, self.kind)})
        if not fitted._parameters(model):
            raise ValueError(f"fediir needs a classifier that trains, but {fitted.classifier!r} is frozen")
        return fitted

    def answer(self, work: Workspace, model: nn.Module) -> Tensor:
        """The classifier's gradient over all the client's rows."""
        total, rows = work.tensor(work.start).new_zeros(1), 0  # which is wider than a bfloat16 gradient
        for batch in self.batches(work, epochs=1):
            x, y = work.take(batch)
            total, rows = total + batch.size * self._gradient(work.loss(model(x), y), model, False), rows + batch.size
        return total / rows

    def gather(self, shared: Shared, state: Tensor | None) -> Tensor:
        gradients = shared.without_wild()
        stacked = torch.stack(list(gradients.values()))
        rows = torch.tensor([shared.rows[client] for client in gradients], dtype=torch.float64)
        mean = (rows / rows.sum()).to(stacked) @ stacked
        return (1 - self.smoothing) * mean + (0 if state is None else self.smoothing * state)

    def brief(self, task: Task, state: Tensor) -> Tensor:
        return state

    def objective(self, work: Workspace, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        assert work.brief is not None
        loss = work.loss(model(x), y)
        return loss + self.penalty * (self._gradient(loss, model, True) - work.brief).square().sum()

    def _parameters(self, model: nn.Module) -> list[nn.Parameter]:
        return [each for each in model.get_submodule(self.classifier or "").parameters() if each.requires_grad]

    def _gradient(self, loss: Tensor, model: nn.Module, differentiable: bool) -> Tensor:
        gradients = torch.autograd.grad(loss, self._parameters(model), create_graph=differentiable)
        return torch.cat([gradient.flatten() for gradient in gradients])
