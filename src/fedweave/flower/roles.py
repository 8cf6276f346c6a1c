"""Telling a model's weights from its statistics and constants, given its arrays or the model itself."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import nn

from fedweave.core.flat import FlatView

Arrays = Mapping[str, np.ndarray]

_STATISTIC = re.compile(r"(.*[./])?(running_mean|running_var|moving_mean|moving_variance)(:0)?")


class Roles(NamedTuple):
    """An array that is named nowhere here keeps the server's values."""

    layers: list[list[str]]
    """The keys of the weights, which pass through the rule, by layer group."""
    statistics: list[str]
    """These become the size-weighted mean of the clients' values."""
    ties: dict[str, str]
    """Second keys for an array, each with the first."""


def roles_in_model(arrays: Arrays, model: nn.Module) -> Roles:
    """Named arrays may be any part of the model's state. Unnamed ones must be all of it, or all its parameters."""
    view, saved = FlatView(model), model.state_dict(keep_vars=True)
    names = list(arrays)
    if _are_unnamed(arrays) and not arrays.keys() <= saved.keys():
        names = list(saved) if len(arrays) == len(saved) else [name for name, _ in model.named_parameters()]
        if len(names) != len(arrays):
            raise ValueError(
                f"there are {len(arrays)} arrays, but the model has {len(saved)} in its state_dict and {len(names)} "
                "parameters"
            )
    first_keys, ties = dict[int, str](), dict[str, str]()
    for (key, array), name in zip(arrays.items(), names, strict=True):
        if name not in saved:
            raise ValueError(f"the array {key!r} is not in the model's state_dict")
        if array.shape != (shape := tuple(saved[name].shape)):
            raise ValueError(f"the array {key!r} has shape {array.shape}, but the model's {name} has {shape}")
        if (first := first_keys.setdefault(id(saved[name]), key)) != key:
            ties[key] = first

    def keys_of(wanted: list[str]) -> list[str]:
        keys = (first_keys.get(id(saved[name])) for name in wanted)
        return [key for key in keys if key is not None and arrays[key].dtype.kind == "f"]

    spans = view.layers.values()
    layers = (
        keys_of([slot.name for slot in view.slots if span.start <= slot.span.start < span.stop]) for span in spans
    )
    return Roles(list(filter(None, layers)), keys_of(view.buffer_names), ties)


def roles_in_arrays(arrays: Arrays) -> Roles:
    """By their keys, or by their shapes where the keys name no modules."""
    floats = {key: array for key, array in arrays.items() if array.dtype.kind == "f" and array.size}
    if _are_unnamed(arrays):
        statistics, norms = _batch_norms_by_shape(arrays)
    else:
        statistics, norms = list(filter(_STATISTIC.fullmatch, floats)), []
    statistics += [key for key in floats if key not in statistics and np.isinf(floats[key]).any()]  # such as masks
    with_statistics = set(map(_module_of, statistics))
    modules, run = dict[tuple[str, int], list[str]](), 0
    for key in (key for key in floats if key not in statistics):
        module = _module_of(key)
        run += not module and (floats[key].ndim > 1 or key in norms)
        modules.setdefault((module, 0 if module else run), []).append(key)
    layers, convolution_before = list[list[str]](), dict[str, list[str]]()
    for (module, _), keys in modules.items():
        axes, convolution = max(floats[key].ndim for key in keys), convolution_before.pop(_module_of(module), None)
        if module and convolution and axes == 1 and module not in with_statistics:  # a GroupNorm, as in `FlatView`
            convolution += keys
            continue
        layers.append(keys)
        if axes > 2:
            convolution_before[_module_of(module)] = keys
    return Roles(layers, statistics, {})


def _are_unnamed(arrays: Arrays) -> bool:
    return list(arrays) == list(map(str, range(len(arrays))))


def _module_of(key: str) -> str:
    return key.replace("/", ".").rpartition(".")[0]


def _batch_norms_by_shape(arrays: Arrays) -> tuple[list[str], list[str]]:
    """The keys of their statistics, and of each one's first weight.

    PyTorch lists scale, shift, mean, variance and a counter. Keras has no counter, so only a positive last vector
    tells its four from two LayerNorms.
    """
    keys, values, statistics, firsts = list(arrays), list(arrays.values()), list[str](), list[str]()
    alike = 0
    for at, (array, following) in enumerate(pairwise([*values, np.empty((0, 0))])):
        is_vector = array.ndim == 1 and array.dtype.kind == "f" and array.size > 0
        alike = alike + 1 if is_vector else 0
        if following.shape == array.shape:
            continue
        is_counted = following.ndim == 0 and following.dtype.kind in "iu"
        if (alike >= 2 and is_counted) or (alike >= 4 and (array > 0).all()):
            statistics += keys[at - 1 : at + 1]
            firsts += [keys[at - 3]] if alike >= 4 else []
        alike = 0
    return statistics, firsts
