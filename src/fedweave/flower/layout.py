"""Between Flower's named arrays and the server's one vector."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import nn

from fedweave.core.errors import blaming
from fedweave.core.flat import Snapshot
from fedweave.flower.roles import roles_in_arrays, roles_in_model

_KEYS_SHOWN = 3


class Misfit(ValueError):
    """The arrays are of another model than the first ones."""


class Layout:
    """Where each array of the first model goes. Every later one has the same keys, order, shapes and dtypes."""

    def __init__(self, record: ArrayRecord, model: nn.Module | None) -> None:
        self._first = arrays = _decoded(record)
        if broken := [key for key, array in arrays.items() if np.isnan(array).any()]:
            raise ValueError(f"the initial array {broken[0]!r} holds NaN")
        self.roles = roles = roles_in_arrays(arrays) if model is None else roles_in_model(arrays, model)
        if not roles.layers:
            raise ValueError("the initial arrays hold no floating-point weights to train; pass the model's")
        keys = [key for layer in roles.layers for key in layer]
        edges = pairwise([0, *accumulate(arrays[key].size for key in keys)])
        self._spans = spans = {key: slice(*span) for key, span in zip(keys, edges, strict=True)}
        self.layers = {layer[0]: slice(spans[layer[0]].start, spans[layer[-1]].stop) for layer in roles.layers}
        self._dtype = np.float64 if any(arrays[key].itemsize > 4 for key in keys) else np.float32

    def describe(self) -> str:
        weights, statistics = len(self._spans), len(self.roles.statistics)
        fixed = len(self._first) - weights - statistics - len(self.roles.ties)
        return (
            f"{weights} of weights in {len(self.layers)} layer groups, {statistics} averaged, {fixed} left as they are"
        )

    def read(self, record: ArrayRecord) -> Snapshot:
        """Raises a `ValueError` that says why the arrays are not a usable version of the model."""
        if missing := [key for key in self._first if key not in record]:
            raise Misfit(f"the arrays {_some(missing)} are missing")
        if extra := [key for key in record if key not in self._first]:
            raise Misfit(f"the arrays {_some(extra)} are not the model's")
        arrays = _decoded(record)
        for key, first in self._first.items():
            if arrays[key].shape != first.shape:
                raise Misfit(f"the array {key!r} has shape {arrays[key].shape}, not {first.shape}")
            if first.dtype.kind != "f" and arrays[key].dtype.kind == "f" and (arrays[key] != arrays[key].round()).any():
                raise Misfit(f"the array {key!r} holds fractions, but began as {first.dtype}, which is not trained")
        with np.errstate(over="ignore"):
            weights = np.concatenate([arrays[key].reshape(-1) for key in self._spans], dtype=self._dtype)
            buffers = {key: arrays[key].astype(self._first[key].dtype) for key in self.roles.statistics}
        broken = [key for key, span in self._spans.items() if not np.isfinite(weights[span]).all()]
        broken += [key for key, new in buffers.items() if not (np.isfinite(new) | (new == self._first[key])).all()]
        if broken:
            raise ValueError(f"the arrays {_some(broken)} hold NaN or infinite values")
        return Snapshot(torch.from_numpy(weights), {key: torch.from_numpy(new) for key, new in buffers.items()})

    def write(self, model: Snapshot) -> ArrayRecord:
        weights = model.weights.numpy()
        arrays = self._first | {key: weights[span] for key, span in self._spans.items()}
        arrays |= {key: values.numpy() for key, values in model.buffers.items()}
        arrays |= {key: arrays[first] for key, first in self.roles.ties.items()}
        return ArrayRecord(
            {key: Array(np.asarray(arrays[key], old.dtype).reshape(old.shape)) for key, old in self._first.items()}
        )


def _decoded(record: Mapping[str, Array]) -> dict[str, np.ndarray]:
    arrays = dict[str, np.ndarray]()
    for key, array in record.items():
        with blaming(f"the array {key!r} cannot be read"):
            arrays[key] = np.asarray(array.numpy())
        if arrays[key].dtype.kind not in "biuf":
            raise ValueError(f"the array {key!r} must hold real numbers, not {arrays[key].dtype}")
    return arrays


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(map(repr, keys[:_KEYS_SHOWN])) + more
