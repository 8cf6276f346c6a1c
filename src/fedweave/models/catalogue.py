"""The built-in models, by name."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fedweave.models.architecture import Architecture, Problem
from fedweave.models.lstm import Lstm
from fedweave.models.plain import Cnn, LeNet, Mlp
from fedweave.models.resnet import ResNet8, ResNet18, ResNet20, ResNet56, ResNet110

MODELS: dict[str, type[Architecture]] = {
    model.kind: model for model in (Mlp, LeNet, Cnn, ResNet8, ResNet20, ResNet56, ResNet110, ResNet18, Lstm)
}


def build_model(
    name: str, shape: Sequence[int], classes: int, *, vocabulary: int | None = None, seed: int = 0, **settings: Any
) -> nn.Module:
    """A new model for rows of `shape`, which is (channels, height, width) for images.

    Args:
        name: one that `fedweave list` shows.
        vocabulary: the number of token ids, where the rows are tokens.
        seed: fixes the starting weights.
        settings: the model's own, as in an experiment's `[model]`.
    """
    return Architecture.model_validate({"kind": name} | settings).build(
        Problem(tuple(shape), classes, vocabulary), seed
    )
