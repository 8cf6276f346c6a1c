"""What a model computes, as a list of calls to layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from fedweave.engine.compiled.layers.elementwise import relu
from fedweave.engine.compiled.layers.foreign import foreign
from fedweave.engine.compiled.layers.normalisation import batch_norm, group_norm
from fedweave.engine.compiled.layers.pooling import max_pool1d, max_pool2d
from fedweave.engine.compiled.layers.registry import Layer


@dataclass(frozen=True)
class Node:
    """The result of the call with this number. The model's input is -1."""

    number: int


@dataclass(frozen=True)
class Weight:
    """A parameter, or one of BatchNorm's running statistics."""

    name: str


@dataclass(frozen=True)
class Constant:
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: bytes

    def array(self) -> np.ndarray:
        return np.frombuffer(self.values, torch.empty(0, dtype=self.dtype).numpy().dtype).reshape(self.shape).copy()


class Call(NamedTuple):
    layer: Layer
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    shape: tuple[int, ...] | None
    """Of a row of its result, unless it has several."""
    axis: int | None = 0
    """Where the model's tensor has the batch, if it has."""

    def inputs(self) -> Iterator[int]:
        return (value.number for value in tree_leaves((self.arguments, self.named)) if isinstance(value, Node))


class Graph(NamedTuple):
    input_shape: tuple[int, ...]
    reads_tokens: bool
    calls: list[Call]
    output: Node
    is_wrapped: bool
    """Whether the model returns the output as the `logits` of an object."""

    def needed(self) -> list[int]:
        """The calls that the output depends on, or that keep running statistics."""
        needed = {self.output.number, *(at for at, call in enumerate(self.calls) if call.layer is batch_norm)}
        for at in reversed(range(len(self.calls))):
            needed.update(self.calls[at].inputs() if at in needed else ())
        return sorted(needed - {-1})

    def foreign_calls(self) -> list[str]:
        """The names of those that are left to torch."""
        return [self.calls[at].arguments[0].__name__ for at in self.needed() if self.calls[at].layer is foreign]


def simplified(graph: Graph) -> Graph:
    """A ReLU moves behind a max pool, where it has far fewer values, or else joins the normalisation before it."""
    calls, output = list(graph.calls), graph.output.number
    readers = np.bincount([1 + number for call in calls for number in call.inputs()] + [1 + output])

    def sole_sources(later: tuple[Layer, ...], earlier: tuple[Layer, ...]) -> Iterator[tuple[int, int]]:
        for at, call in enumerate(calls):
            source = call.arguments[0].number if call.layer in later and call.arguments else -1
            if source >= 0 and readers[1 + source] == 1 and calls[source].layer in earlier and calls[source].arguments:
                yield source, at

    for source, at in sole_sources((max_pool1d, max_pool2d), (relu,)):
        calls[source] = calls[at]._replace(arguments=(calls[source].arguments[0], *calls[at].arguments[1:]))
        calls[at] = Call(relu, (Node(source),), {}, calls[at].shape)
    for source, at in sole_sources((relu,), (batch_norm, group_norm)):
        calls[source] = calls[source]._replace(named=calls[source].named | {"floor": 0.0})
        calls[at] = Call(_same, (Node(source),), {}, calls[at].shape)
    return graph._replace(calls=calls)


def _same(_: Any, value: Any) -> Any:
    return value
