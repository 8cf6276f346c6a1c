"""Inputs that are a tensor or a dictionary of tensors, and outputs that hold their logits by name."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Inputs = Any
"""A tensor, or a dict of tensors."""

PADDING = -100
"""The target of a position that does not count."""

LABEL_KEYS = ("labels", "label", "targets", "target", "y")


def each(function: Callable[[Tensor], Any], x: Inputs) -> Inputs:
    return {key: function(values) for key, values in x.items()} if isinstance(x, Mapping) else function(x)


def tensors_of(x: Inputs) -> list[Tensor]:
    return list(x.values()) if isinstance(x, Mapping) else [x]


def split_off_labels(entries: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    if len(found := [key for key in entries if key in LABEL_KEYS]) != 1 or len(entries) < 2:
        raise ValueError(
            f"a dictionary needs its inputs and one of the keys {', '.join(LABEL_KEYS)}, "
            f"but has {', '.join(map(str, entries)) or 'no keys'}"
        )
    return {key: values for key, values in entries.items() if key != found[0]}, entries[found[0]]


def as_pair(item: Any) -> tuple[Inputs, Any]:
    """One item of a Dataset. Tokenizers give lists of numbers, which collating would take for separate fields."""
    pair = split_off_labels(item) if isinstance(item, Mapping) else item
    if not (isinstance(pair, list | tuple) and len(pair) == 2):
        raise ValueError("each item of a Dataset must be a pair (x, y) or a dictionary")
    x, y = (each(lambda value: np.asarray(value) if isinstance(value, list) else value, part) for part in pair)
    return x, y


def forward(model: nn.Module, x: Inputs) -> Any:
    """A dictionary's entries are keyword arguments, unless `forward` has just one parameter, of another name."""
    if type(x) is not dict:
        return model(x)
    only = _only_parameter(type(model).forward)
    return model(x) if only and x.keys() != {only} else model(**x)


@cache
def _only_parameter(function: Any) -> str | None:
    _, *parameters = inspect.signature(function).parameters.values()
    return parameters[0].name if len(parameters) == 1 and parameters[0].kind != inspect.Parameter.VAR_KEYWORD else None


def logits_of(output: Any) -> Any:
    """As Hugging Face's models give them."""
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def class_logits(output: Tensor) -> Tensor:
    """A column per class. A single output is the logit of class 1."""
    return torch.cat([torch.zeros_like(output), output], 1) if output.shape[1] == 1 else output
