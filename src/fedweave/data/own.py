"""Any torch Dataset as a source. Its rows reach the model as they are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, TensorDataset, default_collate

from fedweave.core.batches import Inputs, as_pair, each, tensors_of
from fedweave.core.errors import blaming
from fedweave.core.randomness import borrowed_globals, global_state
from fedweave.data.names import are_parts
from fedweave.data.samples import Categories, Samples, Targets, make_samples, stays_on_disk, targets_of
from fedweave.data.settings import DataSettings

_CHECKED_TARGETS = 32


@dataclass(frozen=True)
class Items:
    """A Dataset's inputs: in `stored` if they fit and never change, and otherwise fetched for every batch."""

    dataset: Any
    shape: tuple[int, ...]
    stored: Tensor | None
    vocabulary: int | None = None


@dataclass(frozen=True)
class AsGiven:
    form: ClassVar[str] = "given"
    vocabulary: int | None = None

    def __call__(self, items: Items, rows: np.ndarray | None = None) -> Inputs:
        rows = np.arange(items.shape[0]) if rows is None else rows
        if items.stored is not None:
            return items.stored[torch.from_numpy(rows)]
        return default_collate([as_pair(items.dataset[row])[0] for row in rows.tolist()])


def read_own(given: Any, data: DataSettings, owners: Categories | None = None) -> Samples:
    """From a Dataset or an `(x, y)` pair, or from a dict or list with one for each client."""
    data.refuse("a Dataset has no columns", "label", "client", "domain", "features", "text")
    parts = _parts_of(given)
    sizes = [len(part[1] if isinstance(part, tuple) else part) for part in parts.values()]
    if not sum(sizes):
        raise ValueError("there are no rows")
    if len(parts) > 1 and not are_parts(map(str, parts)):
        names = [name if type(name) is int else str(name) for name in parts]
        owners = Categories(np.repeat(np.arange(len(parts)), sizes), names)
    if all(isinstance(part, tuple) and isinstance(part[0], np.ndarray) for part in parts.values()):
        with blaming("the arrays cannot be joined"):
            x, y = map(np.concatenate, zip(*parts.values(), strict=True))
        return make_samples(x, targets_of(y, "y", data.task), owners)
    with blaming("x and y must be numbers, with the same number of rows"):
        sets = [
            TensorDataset(*map(torch.as_tensor, part)) if isinstance(part, tuple) else part for part in parts.values()
        ]
    dataset, classes = ConcatDataset(sets) if len(sets) > 1 else sets[0], _common_classes(parts)
    with borrowed_globals():
        items, y = _read_through(dataset, data)
    if y.ndim > 1 and y.dtype.kind in "iu" and y.shape[1:] != (1,) and data.task in (None, "next-token"):
        items = Items(dataset, items.shape, items.stored, int(max(y.max(), items.vocabulary or 0)) + 1)
        return Samples(items, Targets.of_tokens(len(y))._replace(values=y), owners)
    return make_samples(items, targets_of(y, "the label", data.task, classes), owners)


def _parts_of(given: Any) -> dict[Any, Any]:
    if isinstance(given, tuple) and all(isinstance(part, Dataset) for part in given):
        given = {f"train-{at}-of-{len(given)}": part for at, part in enumerate(given)}
    parts = (
        dict(given) if isinstance(given, Mapping) else dict(enumerate(given if isinstance(given, list) else [given]))
    )
    for part in parts.values():
        indexed = hasattr(part, "__len__") and hasattr(part, "__getitem__") and not hasattr(part, "shape")
        is_pair = isinstance(part, tuple) and len(part) == 2 and all(np.ndim(each) for each in part)
        if not (
            is_pair or (indexed and not isinstance(part, IterableDataset | str | tuple)) or hasattr(part, "features")
        ):
            raise ValueError(
                "expected a Dataset with a length and indexing or a pair (x, y) of many rows, or one such for each "
                f"client, but got a {type(part).__name__}. Save a data frame as Parquet, and name that file"
            )
    return parts


def _common_classes(parts: dict[Any, Any]) -> list[object] | None:
    """Each image folder numbers the classes that it has, so a number may mean another class at each client."""
    named = {
        name: list(part.classes) for name, part in parts.items() if isinstance(getattr(part, "classes", 0), Sequence)
    }
    first = next(iter(named), None)
    if odd := [name for name, classes in named.items() if classes != named[first]]:
        raise ValueError(f"{first} numbers the classes {named[first]}, but {odd[0]} numbers {named[odd[0]]}")
    return named.get(first)


def _read_through(dataset: Any, data: DataSettings) -> tuple[Items, np.ndarray]:
    def fetch(row: int) -> tuple[Inputs, Any]:
        with blaming(f"item {row} of the Dataset"):
            x, y = as_pair(dataset[row])
            return each(torch.as_tensor, x), np.asarray(y)

    before, count, (first, _) = global_state(), len(dataset), fetch(0)
    shape = (count, *(first.shape if isinstance(first, Tensor) else ()))
    is_random = global_state() != before  # such transforms must be drawn anew in each epoch
    size = 2 * count * sum(values.nbytes for values in tensors_of(first))
    lazy = is_random or not isinstance(first, Tensor) or stays_on_disk(size, data)
    has_tokens = isinstance(first, Tensor) and first.ndim == 1 and first.dtype in (torch.int32, torch.int64)
    sets = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset]
    listed = np.array([target for own in sets for target in np.asarray(getattr(own, "targets", ())).tolist()])
    if lazy and not has_tokens and listed.shape[:1] == (count,):
        checked = np.linspace(0, count - 1, _CHECKED_TARGETS, dtype=int).tolist()
        if all(np.array_equal(fetch(row)[1], listed[row]) for row in checked):  # a transform may change them
            return Items(dataset, shape, None), listed
    stored, targets, highest = None if lazy else first.new_empty(shape), list[np.ndarray](), -math.inf
    for row in range(count):
        x, y = fetch(row)
        if (stored is not None and x.shape != first.shape) or (targets and y.shape != targets[0].shape):
            raise ValueError(f"item {row} of the Dataset differs in shape from item 0")
        if stored is not None:
            stored[row] = x
        highest = max(highest, int(x.max())) if has_tokens else highest
        targets.append(y)
    stored = stored if global_state() == before else None  # a transform may leave the first item alone
    return Items(dataset, shape, stored, int(highest) + 1 if has_tokens else None), np.stack(targets)
