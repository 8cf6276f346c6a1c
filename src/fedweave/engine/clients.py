"""Clients' data as users give it, checked and put in one form."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from fedweave.core.errors import name_clients

ClientData = tuple[Any, Any] | Dataset[Any]
Population = Sequence[ClientData] | Mapping[Any, ClientData]


class TensorRows:
    """One client's rows, in memory."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Copies, since a model may write to its input."""
        chosen = torch.from_numpy(rows)
        return self.x.index_select(0, chosen), self.y.index_select(0, chosen)


class DatasetRows:
    """One client's rows, fetched for every batch so that random transforms are drawn anew."""

    def __init__(self, dataset: Any, dtype: torch.dtype, classes: bool) -> None:
        self._dataset, self._dtype, self._classes = dataset, dtype, classes

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        batch = default_collate([self._dataset[row] for row in rows.tolist()])
        if not (isinstance(batch, list | tuple) and len(batch) == 2):
            raise ValueError("each item of a Dataset must be a pair (x, y)")
        return _typed(batch[0], batch[1], self._dtype, self._classes)


Rows = TensorRows | DatasetRows


class Clients:
    """A population's data for one purpose, `train` or `test`.

    Float inputs and targets take the model's type. With `classes`, one whole number per row is a class label.
    """

    def __init__(self, population: Population, purpose: str, dtype: torch.dtype, classes: bool) -> None:
        if isinstance(population, Dataset | Tensor | np.ndarray) or not hasattr(population, "__len__"):
            raise ValueError(f"{purpose} must be a list with one (x, y) pair or Dataset per client")
        self.purpose = purpose
        self.names = list(population if isinstance(population, Mapping) else range(len(population)))
        self.rows: list[Rows] = []
        shapes: dict[int, str] = {}
        for index, name in enumerate(self.names):
            try:
                self.rows.append(_read(population[name], dtype, classes))
                if len(self.rows[index]):
                    shapes[index] = _row_type(self.rows[index])
            except (TypeError, ValueError) as error:
                raise ValueError(f"{self.describe([index])}: {error}") from error
        self.sizes = np.array([len(rows) for rows in self.rows], np.int64)
        if not shapes:
            raise ValueError(f"no client has any {purpose} rows")
        [(self.row_type, _)] = Counter(shapes.values()).most_common(1)
        if odd := [index for index, shape in shapes.items() if shape != self.row_type]:
            raise ValueError(f"{self.describe(odd)}: rows have {shapes[odd[0]]}, but the others' have {self.row_type}")

    def describe(self, indices: Sequence[int]) -> str:
        return f"{name_clients([self.names[index] for index in indices])} ({self.purpose} data)"

    def two_rows(self) -> tuple[int, Tensor, Tensor]:
        """The largest client, and the smallest batch that BatchNorm takes."""
        client = int(self.sizes.argmax())
        return client, *self.rows[client].take(np.arange(2) % self.sizes[client])


def _row_type(rows: Rows) -> str:
    x, y = (rows.x, rows.y) if isinstance(rows, TensorRows) else rows.take(np.arange(1))
    features, targets = (
        f"{str(part.dtype).removeprefix('torch.')} of shape {tuple(part.shape[1:])}" for part in (x, y)
    )
    return f"features {features} and targets {targets}"


def _read(data: Any, dtype: torch.dtype, classes: bool) -> Rows:
    if pair := _stored_pair(data):
        data = pair
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ValueError(f"expected a pair (x, y) or a Dataset with a length and indexing, not {type(data).__name__}")
    if isinstance(data, Tensor | np.ndarray | Mapping | str) or (isinstance(data, list | tuple) and len(data) != 2):
        raise ValueError(f"expected a pair (x, y) or a Dataset, not a {type(data).__name__} of length {len(data)}")
    if not isinstance(data, list | tuple):
        return DatasetRows(data, dtype, classes)
    x, y = _typed(data[0], data[1], dtype, classes)
    if not (x.ndim and y.ndim and len(x) == len(y)):
        raise ValueError(
            f"x and y must have the same number of rows, but have shapes {tuple(x.shape)} and {tuple(y.shape)}"
        )
    return TensorRows(x, y)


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


def _typed(features: Any, targets: Any, dtype: torch.dtype, classes: bool) -> tuple[Tensor, Tensor]:
    x, y = _tensor(features), _tensor(targets)
    if classes and y.shape[1:] in ((), (1,)):
        if y.is_floating_point() and not (y.isfinite() & (y == y.round())).all():
            raise ValueError("class labels must be whole numbers; for other targets, pass a loss such as F.mse_loss")
        y = y.flatten().long()
    if y.dtype != torch.bool:  # as numbers, a mask would index rows
        y = y.to(dtype) if y.is_floating_point() else y.long()
    return (x.to(dtype) if x.is_floating_point() else x).contiguous(), y.contiguous()


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().to_dense()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"features and targets must be numbers, not {array.dtype}")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
