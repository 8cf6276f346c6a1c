"""What every source of data gives."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import psutil

MOST_CLASSES = 100_000


class Categories(NamedTuple):
    """One category per row, as a position in `names`."""

    codes: np.ndarray
    names: Sequence[int | str]

    @classmethod
    def of(cls, values: np.ndarray, what: str, names: Sequence[object] | None = None) -> Self:
        """From whole numbers, text or one-hot rows. Numbers that fit `names` are positions in it."""
        values = _one_per_row(values, what)
        if values.dtype.kind in "SU":
            values = np.strings.strip(decoded(values))
            _refuse_rows(values == "", f"{what} is empty")
        elif values.dtype.kind == "f":
            _refuse_rows(~np.isfinite(values), f"{what} is missing")
            _refuse_rows((values != values.round()) | (abs(values) > 2.0**53), f"{what} is not a whole number")
        elif values.dtype.kind not in "biu":
            raise ValueError(f"{what} must be whole numbers or text, not {values.dtype}")
        if values.dtype.kind in "bf":
            values = values.astype(np.int64)
        distinct, codes = np.unique(values, return_inverse=True)
        if names is not None and values.dtype.kind in "iu" and len(set(names)) == len(names):
            if distinct.tolist() == list(range(1, len(names) + 1)):
                return cls(codes, list(map(str, names)))
            if distinct[0] == 0 and distinct[-1] < len(names):
                return cls(values.astype(np.int64), list(map(str, names)))
        return cls(codes, distinct.tolist())


class Samples(NamedTuple):
    """Rows as a source stores them."""

    x: np.ndarray
    labels: Categories
    owners: Categories | None = None
    """Each row's client, where the source says."""


def make_samples(x: np.ndarray, labels: Categories, owners: Categories | None = None) -> Samples:
    if x.dtype.kind not in "biuf":
        raise ValueError(f"the features must be numbers, not {x.dtype}")
    if not (x.ndim and x.size):
        raise ValueError(f"the features must hold at least one row, but have shape {x.shape}")
    for what, column in (("labels", labels), ("clients", owners)):
        if column and len(column.codes) != len(x):
            raise ValueError(f"there are {len(x):,} rows of features but {len(column.codes):,} {what}")
    if not 2 <= len(labels.names) <= MOST_CLASSES:
        raise ValueError(f"the labels must have 2 to {MOST_CLASSES:,} classes, but have {len(labels.names):,}")
    if len(labels.names) > max(len(x) / 2, 100):
        raise ValueError(
            f"{len(x):,} rows have {len(labels.names):,} different labels, so these are no classes; "
            "for regression, pass a loss to fw.simulate"
        )
    lowest, second, highest = labels.names[0], labels.names[1], labels.names[-1]
    if isinstance(lowest, int) and lowest < 0 <= int(second) and int(highest) > 1:
        raise ValueError(
            f"the label {lowest} seems to mark unlabelled rows; remove them, or give their class a number from 0 up"
        )
    return Samples(x, labels, owners)


def decoded(text: np.ndarray) -> np.ndarray:
    return np.strings.decode(text, "utf-8") if text.dtype.kind == "S" else text


def require_memory(size: int) -> None:
    """Refuse data of `size` bytes before reading it, if this machine cannot hold it."""
    if size > (memory := psutil.virtual_memory().total):
        raise ValueError(f"the data needs {size / 1e9:,.1f} GB of memory, and this machine has {memory / 1e9:,.1f} GB")


def _one_per_row(values: np.ndarray, what: str) -> np.ndarray:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 2 and values.size and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{what} must be one value or one one-hot vector per row, but has shape {values.shape}")
    return values


def _refuse_rows(bad: np.ndarray, problem: str) -> None:
    if bad.any():
        raise ValueError(f"{problem} in {bad.sum():,} of {len(bad):,} rows, first at index {bad.argmax()}")
