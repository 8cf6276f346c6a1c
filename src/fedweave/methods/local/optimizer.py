"""Local training with any torch optimizer."""

from functools import partial
from typing import Any, Self

from pydantic import Field, model_validator

from fedweave.core.workspace import Batch, Workspace
from fedweave.methods.local.epochs import LocalEpochs, add_pull
from fedweave.methods.torch_optimizer import OptimizerChoice, OptimizerOptions, build_optimizer, check_optimizer


class LocalTorch(LocalEpochs):
    """Any `torch.optim` optimizer, with fresh state on every turn."""

    kind, reads_values = "torch", True
    lr: float = Field(default=0.001, gt=0, description="The local learning rate.")
    optimizer: OptimizerChoice = "adam"
    options: OptimizerOptions = Field(default_factory=dict)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        check_optimizer(self.optimizer, self.lr, self.options)
        return self

    def __call__(self, work: Workspace, state: Any) -> Any:
        # Adam treats all values alike, and on a CPU it is by default a dozen passes over each parameter.
        is_adam = isinstance(self.optimizer, str) and self.optimizer.lower() in ("adam", "adamw")
        fused = {"fused": True} if is_adam and not self.options.keys() & {"foreach", "differentiable"} else {}
        gradient = work.zeros()
        parameters, gradients = (
            [work.tensor(vector)] if is_adam and work.reaches_all else work.parameters(vector)
            for vector in (work.weights, gradient)
        )
        optimizer = build_optimizer(self.optimizer, parameters, self.rate_at(work.version), fused | self.options)

        def measure(batch: Batch) -> float:
            before = work.total_loss()
            work.clear(gradient)
            work.descend(work.weights, batch, -1.0, gradient)
            add_pull(work, self.proximal, work.weights, gradient)
            for parameter, values, reached in zip(parameters, gradients, work.reached(), strict=False):
                parameter.grad = values if reached else None
            loss = (work.total_loss() - before) / batch.size
            if self.proximal:  # a line search needs the loss that the gradient belongs to
                loss += self.proximal / 2 * float(work.tensor(work.weights).dist(work.tensor(work.start))) ** 2
            return loss

        for batch in self.batches(work):
            optimizer.step(partial(measure, batch))
        return state
