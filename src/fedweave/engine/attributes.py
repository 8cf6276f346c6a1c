"""Noticing that a model changes itself as it runs, which a recording or a graph of one run would miss."""

import random
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def attributes_of(model: nn.Module, ignored: Container[int] = ()) -> list[Any]:
    """The contents of its counters, generators, buffers and other plain values, but for those with the `ignored` ids.

    BatchNorm counts batches too, but the server never hears of that.
    """
    counts = {id(buffer) for name, buffer in model.named_buffers() if name.endswith("num_batches_tracked")}
    held = tree_leaves([dict(vars(module)) for module in model.modules()])
    contents = (_content(each) for each in held if id(each) not in counts and id(each) not in ignored)
    return [each for each in contents if each is not None]


def _content(value: Any) -> Any:
    match value:
        case Tensor() if not (value.requires_grad or isinstance(value, nn.Parameter)):
            return value.to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        case int() | float() | np.generic():
            return repr(value)
        case np.ndarray():
            return value.tobytes()
        case np.random.Generator():
            return repr(value.bit_generator.state)
        case np.random.RandomState():
            return [*map(_content, value.get_state())]
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate()
        case torch.Generator():
            return _content(value.get_state())
    return None
