"""Naming any `torch.optim` optimizer in settings."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field

from fedweave.core.errors import unknown

OptimizerChoice = Annotated[
    str | Callable[..., torch.optim.Optimizer],
    Field(description="A name in `torch.optim`. From Python, also a class or a function of `(parameters, lr=...)`."),
]
OptimizerOptions = Annotated[dict[str, Any], Field(description="The optimizer's other arguments, such as `betas`.")]

_BY_NAME: dict[str, Callable[..., torch.optim.Optimizer]] = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if inspect.isclass(value) and issubclass(value, torch.optim.Optimizer) and value is not torch.optim.Optimizer
}


def build_optimizer(
    choice: OptimizerChoice, parameters: Iterable[torch.Tensor], lr: float, options: Mapping[str, Any]
) -> torch.optim.Optimizer:
    if isinstance(choice, str):
        if choice.lower() not in _BY_NAME:
            raise unknown("optimizer", choice, _BY_NAME)
        choice = _BY_NAME[choice.lower()]
    return choice(parameters, lr=lr, **options)


def check_optimizer(choice: OptimizerChoice, lr: float, options: Mapping[str, Any]) -> None:
    """Refuse now what the optimizer would refuse in the middle of a run."""
    try:
        build_optimizer(choice, [torch.zeros(1, 1)], lr, options)
    except TypeError as error:
        raise ValueError(f"the optimizer does not take these options: {error}") from None
