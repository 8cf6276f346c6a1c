"""Finding the layers of a user's model that a local program works on."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedweave.core.errors import unknown
from fedweave.core.flat import copy_model


class Layer(NamedTuple):
    name: str
    module: nn.Module
    shape: tuple[int, ...]
    """Of one row of its output."""


def require_modules(model: nn.Module, names: Sequence[str]) -> tuple[str, ...]:
    known = [name for name, _ in model.named_modules() if name]
    for name in names:
        if name not in known:
            raise unknown("module", name, known) if known else ValueError(f"the model has no module {name!r}")
    return tuple(names)


@torch.no_grad()
def layers_of(model: nn.Module, x: Tensor) -> list[Layer]:
    """The submodules that run exactly once on `x` and return a tensor, in the order in which they finish."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError("this method works on the model's layers; pass the model as it was before scripting")
    ran, copied, modules = list[Layer](), copy_model(model, share_frozen=True), dict(model.named_modules())

    def note(name: str, _: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            ran.append(Layer(name, modules[name], tuple(output.shape[1:])))

    with ExitStack() as hooks:
        for name, module in copied.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        copied.train()(x.clone())
    runs = Counter(layer.name for layer in ran)
    return [layer for layer in ran if runs[layer.name] == 1]


def classifier_of(model: nn.Module, x: Tensor, named: str | None, method: str) -> str:
    """The name of the last `Linear` to run, unless the user has named one."""
    require_modules(model, [named] if named else [])
    linear = [layer.name for layer in layers_of(model, x) if isinstance(layer.module, nn.Linear)]
    if not linear or (named and named not in linear):
        problem = f"{named!r} is not one" if named else "the model has none"
        raise ValueError(f"{method} needs a Linear layer that runs once, as the classifier, and {problem}")
    return named or linear[-1]


def require_labels(model: nn.Module, x: Tensor, y: Tensor, classifier: str, method: str) -> None:
    shapes = {layer.name: layer.shape for layer in layers_of(model, x)}
    if y.ndim != 1 or y.dtype != torch.int64 or len(shapes[classifier]) != 1 or shapes.get("") != shapes[classifier]:
        raise ValueError(f"{method} needs one class label per row, and a last Linear layer with an output per class")
