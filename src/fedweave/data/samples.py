"""What every source of data gives."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fedweave.core.memory import require_memory, spare_memory
from fedweave.data.settings import DataSettings, Task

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


class Targets(NamedTuple):
    """What is to be predicted for each row."""

    labels: Categories
    """The classes. For other tasks, groups of like rows, by which a partition can skew the clients."""
    values: np.ndarray | None = None
    """The targets themselves, where they are no classes and do not follow from the inputs."""
    task: Task = "classification"

    @classmethod
    def of_tokens(cls, rows: int) -> Self:
        return cls(Categories(np.zeros(rows, np.int64), [0]), None, "next-token")

    def only(self, rows: np.ndarray) -> Self:
        labels = self.labels._replace(codes=self.labels.codes[rows])
        return self._replace(labels=labels, values=None if self.values is None else self.values[rows])


def targets_of(values: np.ndarray, what: str, task: Task | None, names: Sequence[object] | None = None) -> Targets:
    """Unless `task` says otherwise, numbers with fractions are amounts, and all else is classes."""
    if task == "next-token":
        raise ValueError("next-token prediction needs text; name its column with data.text")
    has_fractions = values.dtype.kind == "f" and (values != values.round())[np.isfinite(values)].any()
    if task == "classification" or not (task or has_fractions):
        return Targets(Categories.of(values, what, names))
    if values.dtype.kind not in "biuf" or not (values.ndim and values.size):
        raise ValueError(f"regression needs numbers, but {what} is {values.dtype} of shape {values.shape}")
    values = values.reshape(len(values), -1).astype(np.float64)
    _refuse_rows(~np.isfinite(values).all(1), f"{what} is missing")
    tenths = np.searchsorted(np.quantile(values[:, 0], np.arange(1, 10) / 10), values[:, 0])
    return Targets(Categories(tenths, range(10)), values, "regression")


class Samples(NamedTuple):
    """Rows as a source stores them."""

    x: Any
    """An array, or something with a `shape` that an encoding takes."""
    targets: Targets
    owners: Categories | None = None
    """Each row's client, where the source says."""
    domains: Categories | None = None


def make_samples(
    x: Any, targets: Targets, owners: Categories | None = None, domains: Categories | None = None
) -> Samples:
    if isinstance(x, np.ndarray) and x.dtype.kind not in "biuf":
        raise ValueError(f"the features must be numbers, not {x.dtype}")
    if not (x.shape and math.prod(x.shape)):
        raise ValueError(f"the features must hold at least one row, but have shape {x.shape}")
    for what, column in (("labels", targets.labels), ("clients", owners), ("domains", domains)):
        if column and len(column.codes) != x.shape[0]:
            raise ValueError(f"there are {x.shape[0]:,} rows of features but {len(column.codes):,} {what}")
    if targets.task == "classification":
        _check_classes(targets.labels)
    return Samples(x, targets, owners, domains)


def require_classes(names: Collection[object]) -> None:
    if not 2 <= len(names) <= MOST_CLASSES:
        raise ValueError(f"the labels must have 2 to {MOST_CLASSES:,} classes, but have {len(names):,}")


def _check_classes(labels: Categories) -> None:
    if len(labels.names) == 1:  # as one site's may
        return
    require_classes(labels.names)
    if len(labels.names) > max(len(labels.codes) / 2, 100):
        raise ValueError(
            f"{len(labels.codes):,} rows have {len(labels.names):,} different labels, so these are no classes; "
            "for amounts, add --task regression"
        )
    lowest, second, highest = labels.names[0], labels.names[1], labels.names[-1]
    if isinstance(lowest, int) and lowest < 0 <= int(second) and int(highest) > 1:
        raise ValueError(
            f"the label {lowest} seems to mark unlabelled rows; remove them, or give their class a number from 0 up"
        )


def stays_on_disk(size: int, data: DataSettings) -> bool:
    """Whether to read rows batch by batch that would take `size` bytes. Training needs room too."""
    if data.lazy is False:
        require_memory(size)
    return size > spare_memory() / 2 if data.lazy is None else data.lazy


def decoded(text: np.ndarray) -> np.ndarray:
    return np.strings.decode(text, "utf-8") if text.dtype.kind == "S" else text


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
