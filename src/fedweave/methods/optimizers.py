"""Server optimizers. The adaptive ones follow Reddi et al., arXiv 2003.00295, and so have no bias correction."""

from abc import abstractmethod
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedweave.core.parts import ServerOptimizer
from fedweave.methods.torch_optimizer import OptimizerChoice, OptimizerOptions, build_optimizer, check_optimizer

_RATE = "The server's learning rate."


class ServerSgd(ServerOptimizer):
    """Subtracts `lr` times the direction. With momentum, this is FedAvgM."""

    kind = "sgd"
    lr: float = Field(default=1.0, gt=0, description=_RATE)
    momentum: float = Field(default=0.0, ge=0, lt=1, description="The share of the last step that carries over.")

    def __call__(self, weights: Tensor, direction: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        velocity = direction if state is None else direction.add(state, alpha=self.momentum)
        return weights.sub(velocity, alpha=self.lr), velocity if self.momentum else None


class ServerAdaptive(ServerOptimizer):
    """Steps along `m / (√v + tau)`, where both start at zero and `m` is a moving mean of the direction."""

    lr: float = Field(default=0.01, gt=0, description=_RATE)
    beta1: float = Field(default=0.9, ge=0, lt=1, description="The share of `m` that carries over.")
    tau: float = Field(default=1e-3, gt=0, description="Added to `√v`; larger is less adaptive.")

    @abstractmethod
    def second_moment(self, old: Tensor, squared: Tensor) -> Tensor: ...

    def __call__(
        self, weights: Tensor, direction: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        first, second = state or (torch.zeros_like(weights),) * 2
        first, second = first.lerp(direction, 1 - self.beta1), self.second_moment(second, direction.square())
        return weights.addcdiv(first, second.sqrt().add_(self.tau), value=-self.lr), (first, second)


class ServerAdagrad(ServerAdaptive):
    """FedAdagrad: `v` adds up the squared directions."""

    kind = "adagrad"
    lr: float = Field(default=0.03, gt=0, description=_RATE)

    def second_moment(self, old: Tensor, squared: Tensor) -> Tensor:
        return old + squared


class ServerAdam(ServerAdaptive):
    """FedAdam: `v` is a moving mean of the squared directions."""

    kind = "adam"
    beta2: float = Field(default=0.99, ge=0, lt=1, description="Nearer 1, `v` changes more slowly.")

    def second_moment(self, old: Tensor, squared: Tensor) -> Tensor:
        return old.lerp(squared, 1 - self.beta2)


class ServerYogi(ServerAdam):
    """FedYogi: `v` moves toward the squared direction by a share of that square."""

    kind = "yogi"

    def second_moment(self, old: Tensor, squared: Tensor) -> Tensor:
        return old.addcmul(squared, (old - squared).sign_(), value=self.beta2 - 1)


class ServerTorch(ServerOptimizer):
    """Any `torch.optim` optimizer that takes the model as one vector and the direction as its gradient."""

    kind = "torch"
    optimizer: OptimizerChoice = "adam"
    lr: float = Field(default=0.001, gt=0, description=_RATE)
    options: OptimizerOptions = Field(default_factory=dict)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        check_optimizer(self.optimizer, self.lr, self.options)
        try:
            self(torch.ones(2), torch.ones(2))
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"this optimizer cannot step from one flat gradient alone: {error}") from None
        return self

    def __call__(self, weights: Tensor, direction: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        moved = weights.clone()
        moved.grad = direction.clone()
        optimizer = build_optimizer(self.optimizer, [moved], self.lr, self.options)
        if state is not None:
            optimizer.state[moved] = {key: _copied(value) for key, value in state.items()}
        optimizer.step()
        return moved.detach(), optimizer.state[moved]


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
