"""Residual networks: He et al., arXiv 1512.03385."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from fedweave.models.architecture import Architecture, Problem
from fedweave.models.pretrained import load_backbone

Norm = Callable[[int], nn.Module]

_NORMS = "BatchNorm, or GroupNorm with one group."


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


class ResNet(Architecture):
    norm: Literal["batch", "group"] = Field(default="group", description=_NORMS)

    @property
    def _norm(self) -> Norm:
        return nn.BatchNorm2d if self.norm == "batch" else partial(nn.GroupNorm, 1)


class SmallResNet(ResNet):
    blocks: ClassVar[int]

    def _build(self, problem: Problem) -> nn.Module:
        first = nn.Conv2d(self._image(problem)[0], 16, 3, 1, 1, bias=False)
        stem = {"conv1": first, "bn1": self._norm(16), "relu": nn.ReLU()}
        return _network(stem, (16, 32, 64), self.blocks, self._norm, problem.classes)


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


class ResNet18(ResNet):
    """The ImageNet ResNet of 18 layers, from random or pretrained weights."""

    kind = "resnet18"
    norm: Literal["batch", "group"] = Field(default="batch", description=_NORMS)
    weights: str | None = Field(
        default=None,
        min_length=1,
        description="`imagenet` downloads `timm/resnet18.a1_in1k` once; or a safetensors file. Default: random.",
    )
    resize: int | None = Field(default=None, ge=1, le=4096, description="Scale images to this side first, such as 224.")

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        if self.weights and self.norm != "batch":
            raise ValueError("pretrained weights belong to BatchNorm, so norm must be batch")
        return self

    def _build(self, problem: Problem) -> nn.Module:
        first = nn.Conv2d(self._image(problem)[0], 64, 7, 2, 3, bias=False)
        stem = {"conv1": first, "bn1": self._norm(64), "relu": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
        resize = {"resize": nn.Upsample((self.resize, self.resize), mode="bilinear")} if self.resize else {}
        model = _network({**resize, **stem}, (64, 128, 256, 512), 2, self._norm, problem.classes)
        if self.weights:
            load_backbone(model, self.weights)
        return model
