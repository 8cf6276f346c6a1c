"""One client's data as users give it, checked and put in one form."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from fedweave.core.batches import PADDING, Inputs, as_pair, each, split_off_labels, tensors_of
from fedweave.core.drifting import Drifting
from fedweave.core.errors import blaming
from fedweave.core.randomness import generator

_PART = 256


class TensorRows:
    """One client's rows, in memory."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return self.y.shape[0]

    def at(self, version: int) -> TensorRows:
        """The rows that the client holds after this many server steps."""
        return self

    def take(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Copies, since a model may write to its input."""
        chosen = torch.from_numpy(rows)
        return self.x.index_select(0, chosen), self.y.index_select(0, chosen)

    @property
    def data(self) -> Any:
        """As a user would give them."""
        return self.x, self.y

    def only(self, rows: np.ndarray) -> TensorRows:
        return TensorRows(*self.take(rows))


class DriftingRows(TensorRows):
    def __init__(self, x: Tensor, y: Tensor, later: Tensor, rate: float) -> None:
        super().__init__(x, y)
        self.later, self._rate = later, rate
        self._order = torch.from_numpy(generator(0, "drift", len(y)).permutation(len(y)))

    def at(self, version: int) -> TensorRows:
        # Rounding first keeps 0.29 * 100 from falling short of 29.
        replaced = self._order[: int(round(min(self._rate * version, len(self)), 6))]
        return TensorRows(self.x.index_copy(0, replaced, self.later[replaced]), self.y)

    @property
    def data(self) -> Drifting:
        return Drifting(self.x, self.y, self.later, self._rate)

    def only(self, rows: np.ndarray) -> DriftingRows:
        return DriftingRows(*self.take(rows), self.later[torch.from_numpy(rows)], self._rate)

    def pooled(self) -> TensorRows:
        return TensorRows(torch.cat([self.x, self.later]), torch.cat([self.y, self.y]))


class DatasetRows:
    """One client's rows, fetched for every batch so that random transforms are drawn anew."""

    def __init__(self, dataset: Any, dtype: torch.dtype, classes: bool) -> None:
        self.data, self._dtype, self._classes = dataset, dtype, classes

    def __len__(self) -> int:
        return len(self.data)

    def at(self, version: int) -> Self:
        return self

    def take(self, rows: np.ndarray) -> tuple[Inputs, Tensor]:
        x, y = default_collate([as_pair(self.data[row]) for row in rows.tolist()])
        return _typed(x, y, self._dtype, self._classes)

    def only(self, rows: np.ndarray) -> DatasetRows:
        return DatasetRows(Subset(self.data, rows.tolist()), self._dtype, self._classes)


class DictionaryRows:
    """One client's rows, in memory, with inputs that go by name."""

    def __init__(self, x: dict[str, Tensor], y: Tensor) -> None:
        self.data, self.y = (x, y), y

    def __len__(self) -> int:
        return len(self.y)

    def at(self, version: int) -> Self:
        return self

    def take(self, rows: np.ndarray) -> tuple[Inputs, Tensor]:
        chosen = torch.from_numpy(rows)
        return each(lambda values: values[chosen], self.data[0]), self.y[chosen]

    def only(self, rows: np.ndarray) -> DictionaryRows:
        return DictionaryRows(*self.take(rows))


Rows = TensorRows | DatasetRows | DictionaryRows


def known_labels(rows: Rows) -> Tensor | None:
    """All the targets, where they can be had without reading every row. A Dataset may have a tensor `targets`."""
    if not isinstance(rows, DatasetRows):
        return rows.y
    data, places = rows.data, np.arange(len(rows))
    while type(data) is Subset:
        places, data = np.asarray(data.indices, np.int64)[places], data.dataset
    listed = getattr(data, "targets", None)
    return torch.as_tensor(listed)[places] if isinstance(listed, Tensor) and len(listed) == len(data) else None


def in_parts(rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """All the rows, a few at a time."""
    return (rows.take(np.arange(first, min(first + _PART, len(rows)))) for first in range(0, len(rows), _PART))


def hold_out(rows: Rows, share: float, random: np.random.Generator) -> tuple[Rows, Rows]:
    """The rows that stay, and a share of them that is held out: at least one, but never the only one."""
    order, count = random.permutation(len(rows)), min(max(round(share * len(rows)), 1), max(len(rows) - 1, 0))
    return rows.only(np.sort(order[count:])), rows.only(np.sort(order[:count]))


def labels_outside(labels: np.ndarray, classes: int) -> str:
    outside = sorted(set(labels[(labels < 0) & (labels != PADDING) | (labels >= classes)].tolist()))[:5]
    return f"has labels {outside}, but the model's {classes} outputs stand for the classes 0 to {classes - 1}"


def row_type(rows: Rows) -> str:
    x, y = (rows.x, rows.y) if isinstance(rows, TensorRows) else rows.take(np.arange(1))
    described = each(_type_of, x)
    features = ", ".join(map(": ".join, sorted(described.items()))) if isinstance(x, dict) else described
    return f"features {features} and targets {_type_of(y)}"


def _type_of(values: Tensor) -> str:
    return f"{str(values.dtype).removeprefix('torch.')} of shape {tuple(values.shape[1:])}"


def read_rows(data: Any, dtype: torch.dtype, classes: bool) -> Rows:
    """Float inputs and targets take `dtype`. With `classes`, one whole number per row is a class label."""
    if isinstance(data, Drifting):
        return _drifting(data, dtype, classes)
    if pair := _stored_pair(data):
        data = pair
    elif isinstance(data, Mapping):
        data = split_off_labels(data)
    elif isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data):
        with blaming("its items cannot be stacked"):
            data = tuple(default_collate(list(map(as_pair, data))))
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ValueError(f"expected a pair (x, y) or a Dataset with a length and indexing, not {type(data).__name__}")
    if isinstance(data, Tensor | np.ndarray | str) or (isinstance(data, list | tuple) and len(data) != 2):
        raise ValueError(f"expected a pair (x, y) or a Dataset, not a {type(data).__name__} of length {len(data)}")
    if not isinstance(data, list | tuple):
        return DatasetRows(data, dtype, classes)
    return _paired(data[0], data[1], dtype, classes)


def _drifting(data: Drifting, dtype: torch.dtype, classes: bool) -> DriftingRows:
    first, later = (_paired(x, data.y, dtype, classes) for x in (data.x, data.later))
    if not (isinstance(first, TensorRows) and isinstance(later, TensorRows)):
        raise ValueError("drifting inputs must be tensors, not dictionaries")
    if row_type(first) != row_type(later):
        raise ValueError(f"its later rows have {row_type(later)}, but its first ones have {row_type(first)}")
    if not 0 <= data.rate < math.inf:
        raise ValueError(f"the rate of drift must be finite and not negative, but is {data.rate}")
    return DriftingRows(first.x, first.y, later.x, data.rate)


def _paired(features: Any, targets: Any, dtype: torch.dtype, classes: bool) -> Rows:
    x, y = _typed(features, targets, dtype, classes)
    for values in tensors_of(x):
        if not (values.ndim and y.ndim and len(values) == len(y)):
            raise ValueError(
                f"x and y must have the same number of rows, but have shapes {tuple(values.shape)} and {tuple(y.shape)}"
            )
    return DictionaryRows(x, y) if isinstance(x, dict) else TensorRows(x, y)


def _stored_pair(data: Any) -> tuple[Tensor, ...] | None:
    """A list of samples, a `TensorDataset` or a subset of one as tensors, which the compiled path can then read."""
    if type(data) is TensorDataset:
        return data.tensors
    if type(data) is list and all(type(item) is tuple and len(item) == 2 for item in data):
        columns = zip(*data, strict=True) if data else ((), ())
        return tuple(_tensor([np.asarray(value) for value in column]) for column in columns)
    if type(data) is Subset:
        base, rows = data.dataset, torch.as_tensor(data.indices, dtype=torch.long)
        while type(base) is Subset:
            rows = torch.tensor([base.indices[row] for row in rows.tolist()], dtype=torch.long)
            base = base.dataset
        if type(base) is TensorDataset:
            return tuple(tensor[rows] for tensor in base.tensors)
    return None


def _typed(features: Any, targets: Any, dtype: torch.dtype, classes: bool) -> tuple[Inputs, Tensor]:
    x, y = as_inputs(features, dtype), _tensor(targets)
    if classes and y.shape[1:] in ((), (1,)):
        if y.is_floating_point() and not (y.isfinite() & (y == y.round())).all():
            raise ValueError("class labels must be whole numbers; for other targets, pass a loss such as F.mse_loss")
        y = y.flatten().long()
    if y.dtype != torch.bool:  # as numbers, a mask would index rows
        y = y.to(dtype) if y.is_floating_point() else y.long()
    return x, y.contiguous()


def as_inputs(features: Any, dtype: torch.dtype) -> Inputs:
    tensors = each(_tensor, features)
    return each(lambda values: (values.to(dtype) if values.is_floating_point() else values).contiguous(), tensors)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().to_dense()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"features and targets must be numbers, not {array.dtype}")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
