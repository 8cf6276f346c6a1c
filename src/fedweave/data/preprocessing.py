"""From stored features to a model's inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedweave.data.samples import require_memory

_BLOCK_VALUES = 1 << 17  # a float64 block stays in cache
_CHANNELS = (1, 2, 3, 4)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ROUNDING = 1e-12  # relative to the mean, a deviation that a constant can get from rounding alone


@dataclass(frozen=True)
class Preprocessing:
    """Puts images' channels first, and computes `(x - mean) / deviation` along one axis of a row."""

    stored_shape: tuple[int, ...]
    mean: list[float]
    deviation: list[float]
    axis: int = 0

    @classmethod
    def identity(cls, x: np.ndarray) -> Self:
        return cls(x.shape[1:], [0.0], [1.0])

    @classmethod
    def imagenet(cls, x: np.ndarray) -> Self:
        if x.dtype != np.uint8 or arranged(x).ndim != 4 or arranged(x).shape[1] != 3:
            raise ValueError(f"ImageNet's scaling needs colour images of bytes, not {x.dtype} of shape {x.shape[1:]}")
        mean, deviation = ([255 * value for value in each] for each in _IMAGENET)
        return cls(x.shape[1:], mean, deviation)

    @classmethod
    def fit(cls, x: np.ndarray, rows: np.ndarray, sequences: bool) -> Self:
        """From the finite values in `rows`: per channel for images, and per column for tables and sequences."""
        axis = 2 if sequences and x.ndim == 3 and x.dtype != np.uint8 else 0
        shared = x.ndim == 2 and x.dtype == np.uint8  # flattened pixels, of which some hardly ever vary
        origin, count, total, squares = np.zeros((4, 1))
        for span, block in _blocks(x, rows):
            values = (
                block.reshape(1, -1) if shared else np.moveaxis(block, 1 + axis, 0).reshape(block.shape[1 + axis], -1)
            )
            finite = np.isfinite(values)
            if not span.start:  # sums around a value near the mean lose no digits
                origin = values.sum(1, where=finite) / np.maximum(finite.sum(1), 1)
            values -= origin[:, None]
            if not finite.all():
                values[~finite] = 0
            count = count + np.count_nonzero(finite, axis=1)
            total, squares = total + values.sum(1), squares + np.einsum("ij,ij->i", values, values)
        offset = total / np.maximum(count, 1)
        mean, deviation = origin + offset, np.sqrt(np.maximum(squares / np.maximum(count, 1) - offset**2, 0))
        deviation = np.where(deviation > _ROUNDING * abs(mean), deviation, 1.0)
        return cls(x.shape[1:], mean.tolist(), deviation.tolist(), axis)

    def __call__(self, x: np.ndarray | Tensor, rows: np.ndarray | None = None) -> Tensor:
        """All of `x`, or the given rows, as float32."""
        x = np.asarray(x)
        if x.shape[1:] != tuple(self.stored_shape):
            raise ValueError(f"expected rows of shape {tuple(self.stored_shape)}, not {x.shape[1:]}")
        rows, shape = np.arange(len(x)) if rows is None else rows, arranged(x).shape[1:]
        require_memory(x.nbytes + 4 * len(rows) * math.prod(shape))
        mean, deviation = (
            np.reshape(each, (-1,) + (1,) * (len(shape) - 1 - self.axis)) for each in (self.mean, self.deviation)
        )
        inputs = torch.empty(len(rows), *shape, dtype=torch.float32)
        for span, block in _blocks(x, rows):
            block -= mean
            np.multiply(block, 1 / deviation, out=inputs.numpy()[span])
        return inputs


def arranged(x: np.ndarray) -> np.ndarray:
    """A view in which images have their channels first."""
    if x.ndim in (1, 3):
        return x[:, None]
    channels_last = x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS
    return np.moveaxis(x, 3, 1) if channels_last else x


def _blocks(x: np.ndarray, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Copies of the rows in float64, a few at a time."""
    step = max(_BLOCK_VALUES // math.prod(x.shape[1:]), 1)
    for first in range(0, len(rows), step):
        span = slice(first, first + step)
        yield span, arranged(x[rows[span]]).astype(np.float64, order="C")
