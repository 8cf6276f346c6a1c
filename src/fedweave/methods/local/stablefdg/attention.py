"""Pooling the last feature map by what it has in common with another sample of its class."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_KEY_SIZE = 30


class Attentive(nn.Module):
    """A model whose classifier also sees an attention-pooled feature map.

    A linear layer on two concatenated inputs is the sum of one on each, so the model keeps its own classifier.
    """

    def __init__(self, model: nn.Module, last_map: str, channels: int, classifier: str, classes: int) -> None:
        super().__init__()
        self.model, self._last_map, self._classifier = model, last_map, classifier
        self.queries, self.keys = nn.Linear(channels, _KEY_SIZE), nn.Linear(channels, _KEY_SIZE)
        self.attended = nn.Linear(channels, classes, bias=False)

    def forward(self, x: Tensor, partners: Tensor | None = None) -> Tensor:
        """`partners` gives each row another of its class. Without, each is its own."""
        maps: list[Tensor] = []

        def keep(_: nn.Module, __: Any, output: Tensor) -> None:
            maps.append(output.flatten(2).transpose(1, 2).clone())  # a later layer may change it in place

        def add(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            return output + self.attended(self.pooled(maps[0], partners))

        last_map, classifier = (self.model.get_submodule(name) for name in (self._last_map, self._classifier))
        with last_map.register_forward_hook(keep), classifier.register_forward_hook(add):
            return self.model(x)

    def pooled(self, positions: Tensor, partners: Tensor | None) -> Tensor:
        """`positions` is rows by positions by channels."""
        query, keys = F.normalize(self.queries(positions), dim=2).mean(1), F.normalize(self.keys(positions), dim=2)
        if partners is not None:
            query = (query + query[partners]) / 2
        return ((keys * query[:, None]).sum(2, keepdim=True).softmax(1) * positions).sum(1)


def partners_of(labels: Tensor, random: np.random.Generator) -> Tensor:
    """For each row, another of its class, or itself where there is none."""
    same = (labels[:, None] == labels).cpu().numpy()
    merits = same * (1 + random.random(same.shape))
    np.fill_diagonal(merits, 0.5)
    return torch.from_numpy(merits.argmax(1))
