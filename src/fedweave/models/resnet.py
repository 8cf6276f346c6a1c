"""Residual networks: He et al., arXiv 1512.03385."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fedweave.models.architecture import Architecture, Problem

Norm = Callable[[int], nn.Module]

_ONE_GROUP: Norm = partial(nn.GroupNorm, 1)


class Block(nn.Module):
    """Its parameters, like the whole network's, have the names that published ImageNet weights use."""

    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), norm(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


def _network(stem: dict[str, nn.Module], widths: Sequence[int], blocks: int, norm: Norm, classes: int) -> nn.Module:
    layers, before = OrderedDict(stem), widths[0]
    for stage, width in enumerate(widths, 1):
        inputs = [before] + [width] * (blocks - 1)
        layers[f"layer{stage}"], before = nn.Sequential(*(Block(each, width, norm) for each in inputs)), width
    return nn.Sequential(
        layers | {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(before, classes)}
    )


class SmallResNet(Architecture):
    blocks: ClassVar[int]

    def _build(self, problem: Problem) -> nn.Module:
        first = nn.Conv2d(self._image(problem)[0], 16, 3, 1, 1, bias=False)
        stem = {"conv1": first, "bn1": _ONE_GROUP(16), "relu": nn.ReLU()}
        return _network(stem, (16, 32, 64), self.blocks, _ONE_GROUP, problem.classes)


class ResNet8(SmallResNet):
    """The CIFAR ResNet of 8 layers, with one-group GroupNorm."""

    kind, blocks = "resnet8", 1


class ResNet20(SmallResNet):
    """The CIFAR ResNet of 20 layers, with one-group GroupNorm."""

    kind, blocks = "resnet20", 3


class ResNet56(SmallResNet):
    """The CIFAR ResNet of 56 layers, with one-group GroupNorm."""

    kind, blocks = "resnet56", 9


class ResNet110(SmallResNet):
    """The CIFAR ResNet of 110 layers, with one-group GroupNorm."""

    kind, blocks = "resnet110", 18


class ResNet18(Architecture):
    """The ImageNet ResNet of 18 layers, from random weights."""

    kind = "resnet18"
    norm: Literal["batch", "group"] = Field(default="batch", description="BatchNorm, or GroupNorm with one group.")

    def _build(self, problem: Problem) -> nn.Module:
        norm = nn.BatchNorm2d if self.norm == "batch" else _ONE_GROUP
        first = nn.Conv2d(self._image(problem)[0], 64, 7, 2, 3, bias=False)
        stem = {"conv1": first, "bn1": norm(64), "relu": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
        return _network(stem, (64, 128, 256, 512), 2, norm, problem.classes)
