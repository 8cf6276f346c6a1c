"""Recording the torch calls that a model makes.

The model really runs, so modules, functional calls and arithmetic on shapes all work. Whatever could make
another run differ from the recording (values read in Python, hooks, random branches, state) is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fedweave.core.randomness import global_state
from fedweave.engine.compiled.builder import Builder, Unsupported, Value, require
from fedweave.engine.compiled.layers.elementwise import DROPOUTS
from fedweave.engine.compiled.layers.registry import LAYERS, Layer

_TRACED_ROWS = (2, 1, 37)

_QUERIES = {
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point")),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
}
_CASTS = {Tensor.float, Tensor.to, Tensor.type, Tensor.cpu}
_REARRANGING_NAMES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose")
_REARRANGEMENTS = {F.pad, Tensor.contiguous, Tensor.clone, Tensor.__getitem__} | {
    getattr(home, name) for name in _REARRANGING_NAMES for home in (torch, Tensor) if hasattr(home, name)
}


@dataclass(frozen=True)
class Node:
    """The result of the call with this number. The model's input is -1."""

    number: int


@dataclass(frozen=True)
class Weight:
    name: str


class Call(NamedTuple):
    layer: Layer
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    shape: tuple[int, ...]


class Graph(NamedTuple):
    input_shape: tuple[int, ...]
    calls: list[Call]
    output: Node


def rearrange(builder: Builder, input: Value, places: bytes, shape: tuple[int, ...]) -> Value:
    """Element `i` of the result is the input's element `places[i]`, or zero where that is -1."""
    return Value(input.buffer, np.append(input.index, -1)[np.frombuffer(places, np.int64)].reshape(shape))


def trace(model: nn.Module, shape: tuple[int, ...], training: bool) -> Graph:
    """The calls that `model` makes on rows of `shape`, which must be the same for every batch size."""
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    require(not any(getattr(module, name) for module in model.modules() for name in hooks), "it has hooks")
    model.train(training)
    before = global_state(), _plain_attributes(model)
    first, *others = (_record(model, rows, shape) for rows in _TRACED_ROWS)
    require(global_state() == before[0], "it draws random numbers other than for dropout")
    require(_plain_attributes(model) == before[1], "it changes its own attributes as it runs")
    require(all(graph == first for graph in others), "what it computes depends on the batch size")
    return first


def _plain_attributes(model: nn.Module) -> list[Any]:
    return [value for module in model.modules() for value in vars(module).values() if isinstance(value, int | float)]


def _record(model: nn.Module, rows: int, shape: tuple[int, ...]) -> Graph:
    x = torch.randn(rows, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    recorder = _Recorder(model, x)
    try:
        with torch.enable_grad(), recorder:
            output = model(x)
    except Unsupported as reason:
        raise Unsupported(f"{reason}{_whereabouts(reason, model)}") from reason
    require(isinstance(output, Tensor), "it returns something other than one tensor")
    return Graph(shape, recorder.calls, recorder.node(output))


def _whereabouts(error: Exception, model: nn.Module) -> str:
    """The innermost submodule that was running."""
    names = {id(module): f"{type(module).__name__} {name!r}" for name, module in model.named_modules() if name}
    running = (id(frame.f_locals.get("self")) for frame, _ in walk_tb(error.__traceback__))
    return next((f", in {names[module]}" for module in reversed(list(running)) if module in names), "")


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._rows = len(x)
        self._weights = {id(parameter): Weight(name) for name, parameter in model.named_parameters()}
        self._nodes = WeakIdKeyDictionary({x: (Node(-1), x._version)})

    def node(self, tensor: Tensor) -> Node:
        require(tensor in self._nodes, "it computes with a buffer, a constant tensor or a bare parameter")
        node, version = self._nodes[tensor]
        require(tensor._version == version, "it changes a tensor in place through a view")
        return node

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _QUERIES:
            return func(*args, **kwargs)
        if func in _CASTS and func(*args, **kwargs) is args[0]:
            return args[0]
        if func in DROPOUTS and not (kwargs["training"] and kwargs["p"]):
            return args[0]
        name = getattr(func, "__name__", repr(func))
        require(func in LAYERS or func in _REARRANGEMENTS, f"it calls {name}, which has no kernel")
        require(torch.is_grad_enabled(), f"it calls {name} with gradients off")
        self.node(args[0] if args else kwargs["input"])
        arguments = tuple(map(self._symbol, args))
        named = {key: self._symbol(value) for key, value in kwargs.items()}
        with torch.no_grad():
            if func in DROPOUTS:
                result = args[0].mul_(1) if kwargs["inplace"] else args[0].clone()
            else:
                result = func(*args, **kwargs)
        require(isinstance(result, Tensor), f"its call of {name} returns several tensors")
        require(result.dtype == torch.float32, f"its call of {name} does not return float32")
        require(result.ndim and len(result) == self._rows, f"its call of {name} does not keep the batch as first axis")
        shape = tuple(result.shape[1:])
        if func in LAYERS:
            self.calls.append(Call(LAYERS[func], arguments, named, shape))
        else:
            places = self._places(lambda x: func(x, *args[1:], **kwargs), args[0], result)
            self.calls.append(Call(rearrange, (arguments[0], places, shape), {}, shape))
        self._nodes[result] = Node(len(self.calls) - 1), result._version
        return result

    def _symbol(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._weights.get(id(value)) or self.node(value)
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            raise Unsupported("it passes a list of tensors to a function")
        return value

    def _places(self, rearranged: Callable[[Tensor], Tensor], x: Tensor, result: Tensor) -> bytes:
        """Learn what a rearrangement does to one row, by applying it to the elements' numbers."""
        numbers = torch.arange(1, x.numel() + 1, dtype=torch.float64).view(x.shape)
        places = rearranged(numbers)[0].long().flatten() - 1
        require(((places >= -1) & (places < x[0].numel())).all(), "it mixes the rows of a batch")
        expected = F.pad(x.reshape(self._rows, -1), (0, 1))[:, places]
        require(torch.equal(expected, result.reshape(self._rows, -1)), "it mixes rows, or pads with other than zero")
        return places.numpy().tobytes()
