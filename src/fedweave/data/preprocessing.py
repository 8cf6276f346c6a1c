"""From stored features to a model's inputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedweave.core.memory import require_memory

_BLOCK_VALUES = 1 << 17  # a float64 block stays in cache
_CHANNELS = (1, 2, 3, 4)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL_BYTE = 85.0
_LARGEST_VOCABULARY = 1_000_000
_ROUNDING = 1e-12  # relative to the mean, a deviation that a constant can get from rounding alone


class Moments(NamedTuple):
    """All that scaling is fitted to. Sites can add these up without sharing rows."""

    rows: int
    mean: float = 0.0
    variance: float = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        return cls(len(values), float(values.mean()), float(values.var())) if len(values) else cls(0)


def scaling_of(moments: Sequence[Moments]) -> tuple[list[float], list[float]]:
    """The means, and the deviations, of which a constant's is 1."""
    _, mean, variance = np.array(moments, np.float64).T
    return mean.tolist(), np.where((deviation := np.sqrt(variance)) > _ROUNDING * abs(mean), deviation, 1.0).tolist()


@dataclass(frozen=True)
class Preprocessing:
    """Puts images' channels first, and computes `(x - mean) / deviation` along one axis of a row."""

    form: ClassVar[str] = "array"
    vocabulary: ClassVar[None] = None
    stored_shape: tuple[int, ...]
    mean: list[float]
    deviation: list[float]
    axis: int = 0
    of_bytes: bool = False

    @classmethod
    def identity(cls, x: np.ndarray) -> Self:
        return cls(x.shape[1:], [0.0], [1.0], 0, x.dtype == np.uint8)

    @classmethod
    def fixed(cls, x: np.ndarray) -> Self:
        """Bytes are scaled as for a usual picture. Of other numbers nothing is known."""
        return cls(x.shape[1:], [_USUAL_BYTE], [_USUAL_BYTE], 0, True) if x.dtype == np.uint8 else cls.identity(x)

    @classmethod
    def imagenet(cls, x: np.ndarray) -> Self:
        if len(x.shape) != 4 or x.dtype != np.uint8 or _row_shape(x)[0] != 3:
            kind = getattr(x, "dtype", "a table")
            raise ValueError(f"ImageNet's scaling needs colour images of bytes, not {kind} of shape {x.shape[1:]}")
        mean, deviation = ([255 * value for value in each] for each in _IMAGENET)
        return cls(x.shape[1:], mean, deviation, 0, True)

    @classmethod
    def fit(cls, x: np.ndarray, moments: Sequence[Moments], sequences: bool) -> Self:
        return cls(x.shape[1:], *scaling_of(moments), _scaled_axis(x, sequences), x.dtype == np.uint8)

    @staticmethod
    def moments(x: np.ndarray, rows: np.ndarray, sequences: bool) -> list[Moments]:
        """Of the finite values in `rows`: per channel for images, and per column for tables and sequences."""
        axis = _scaled_axis(x, sequences)
        shared = len(x.shape) == 2 and x.dtype == np.uint8  # flattened pixels, of which some hardly ever vary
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
        variance = np.maximum(squares / np.maximum(count, 1) - offset**2, 0)
        return list(
            map(Moments, count.astype(int).tolist(), (origin + offset).tolist(), variance.tolist(), strict=True)
        )

    def __call__(self, x: Any, rows: np.ndarray | None = None) -> Tensor:
        """All of `x`, or the given rows, as float32."""
        x = x if isinstance(getattr(x, "dtype", None), np.dtype) else np.asarray(x)  # lazy images stay so
        self._check_shape(x)
        rows, shape = np.arange(len(x)) if rows is None else rows, _row_shape(x)
        require_memory(4 * len(rows) * math.prod(shape))
        mean, deviation = (
            np.reshape(each, (-1,) + (1,) * (len(shape) - 1 - self.axis)) for each in (self.mean, self.deviation)
        )
        inputs = torch.empty(len(rows), *shape, dtype=torch.float32)
        for span, block in _blocks(x, rows):
            block -= mean
            np.multiply(block, 1 / deviation, out=inputs.numpy()[span])
        return inputs

    def check(self, x: np.ndarray) -> None:
        """Refuse new rows that would give wrong answers without a sign."""
        self._check_shape(x)
        if self.of_bytes and x.dtype.kind == "f" and np.nanmax(x) <= 1 < max(self.mean):
            raise ValueError("the model was trained on values from 0 to 255, and these end at 1; multiply them by 255")

    def _check_shape(self, x: np.ndarray) -> None:
        if x.shape[1:] != tuple(self.stored_shape):
            raise ValueError(f"expected rows of shape {tuple(self.stored_shape)}, not {x.shape[1:]}")


@dataclass(frozen=True)
class TokenIds:
    """Integers that stay as they are."""

    form: ClassVar[str] = "tokens"
    vocabulary: int

    @classmethod
    def fit(cls, x: np.ndarray) -> Self:
        cls(_LARGEST_VOCABULARY)._check(x)
        return cls(int(x.max()) + 1)

    def __call__(self, x: np.ndarray, rows: np.ndarray | None = None) -> Tensor:
        self._check(ids := x if rows is None else x[rows])
        return torch.from_numpy(ids.astype(np.int64))

    def _check(self, x: np.ndarray) -> None:
        if x.min() < 0 or x.max() >= self.vocabulary:
            raise ValueError(
                f"token ids must lie from 0 to {self.vocabulary - 1:,}, but lie from {x.min():,} to {x.max():,}; "
                "store measurements as floats"
            )


def _scaled_axis(x: np.ndarray, sequences: bool) -> int:
    return 2 if sequences and len(x.shape) == 3 and x.dtype != np.uint8 else 0


def _row_shape(x: np.ndarray) -> tuple[int, ...]:
    return arranged(np.empty((0, *x.shape[1:]))).shape[1:]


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
