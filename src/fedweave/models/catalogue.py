"""The built-in models, by name."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fedweave.models.architecture import Architecture, Problem
from fedweave.models.lstm import Lstm
from fedweave.models.plain import Cnn, LeNet, Mlp
from fedweave.models.resnet import ResNet8, ResNet18, ResNet20, ResNet56, ResNet110
from fedweave.models.text import TextCnn

MODELS: dict[str, type[Architecture]] = {
    model.kind: model for model in (Mlp, LeNet, Cnn, ResNet8, ResNet20, ResNet56, ResNet110, ResNet18, Lstm, TextCnn)
}

_SMALLEST_IMAGE = 16
_FEW_ROWS = 5000  # on which the usual two layers of 200 overfit


def usual_model(problem: Problem, rows: int) -> Architecture:
    """For data of this shape, where the user names none."""
    if problem.vocabulary:
        return TextCnn()
    if len(problem.shape) == 3 and min(problem.shape[1:]) >= _SMALLEST_IMAGE:
        return LeNet()
    is_small_table = len(problem.shape) == 1 and rows < _FEW_ROWS
    return Mlp(hidden=(32,)) if is_small_table else Mlp()


def build_model(
    name: str, shape: Sequence[int], classes: int, *, vocabulary: int | None = None, seed: int = 0, **settings: Any
) -> nn.Module:
    """A new model for rows of `shape`, which is (channels, height, width) for images.

    Args:
        name: one that `fedweave list` shows, or "file.py:factory".
        vocabulary: the number of token ids, where the rows are tokens.
        seed: fixes the starting weights.
        settings: the model's own, as in an experiment's `[model]`.
    """
    return Architecture.model_validate({"kind": name} | settings).build(
        Problem(tuple(shape), classes, vocabulary), seed
    )
