"""Rows, split over clients and into training and test data."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedweave.core.drifting import Drifting
from fedweave.core.errors import position
from fedweave.core.randomness import generator
from fedweave.data.drift import Drift
from fedweave.data.partitions import Dirichlet, Partition, random_ranks
from fedweave.data.preprocessing import Preprocessing
from fedweave.data.samples import Categories, Samples, make_samples
from fedweave.data.sources import DIGITS, DataSettings

Pairs = dict[int | str, tuple[Tensor, Tensor] | Drifting]

_LARGEST_VOCABULARY = 1_000_000


@dataclass(frozen=True, repr=False)
class Federation:
    """Clients' data, ready for `simulate`."""

    train: Pairs
    test: Pairs | None
    """Leaves out clients of one row, which only train. With `test_clients`, it holds only those."""
    classes: Sequence[int | str]
    """What the labels 0, 1, ... stand for."""
    shape: tuple[int, ...]
    """Of one row of inputs."""
    vocabulary: int | None
    """The number of token ids, where the inputs are tokens."""
    preprocessing: Preprocessing | None
    partition: Partition | None
    """With its defaults worked out, or `None` where the data names its clients."""
    unseen: tuple[Tensor, Tensor] | Drifting | None = None
    """The rows of a domain that was left out."""

    def __repr__(self) -> str:
        return f"Federation({len(self.train)} clients, rows of shape {self.shape}, {len(self.classes)} classes)"


def load_clients(
    path: str | PathLike[str] = DIGITS,
    *,
    partition: Partition | None = None,
    drift: Drift | None = None,
    seed: int = 0,
    sequences: bool = False,
    **settings: Any,
) -> Federation:
    """Read a data set and split it over clients.

    Args:
        path: an NPZ file, an IDX file or folder, or "digits".
        partition: how to deal out the rows, unless `client` names an array. Default: `Dirichlet()`.
        drift: a second source that gradually replaces the clients' rows.
        sequences: take a table of integers as token ids, and rows of two axes as steps by features.
        settings: `features`, `label`, `client`, `test_share` and the other keys of an experiment's `[data]`.
    """
    data = DataSettings(path=fspath(path), **settings)
    return federate(deal(data.read(), data, partition, seed), data, seed, sequences, drift)


def split_clients(
    x: Any,
    y: Any,
    *,
    client: Any = None,
    partition: Partition | None = None,
    seed: int = 0,
    sequences: bool = False,
    **settings: Any,
) -> Federation:
    """`load_clients` for arrays in memory. `client` holds each row's client."""
    owners = None if client is None else Categories.of(_array(client), "client")
    samples = make_samples(np.asarray(x), Categories.of(_array(y), "y"), owners)
    data = DataSettings(**settings)
    return federate(deal(samples, data, partition, seed), data, seed, sequences)


def _array(column: Any) -> np.ndarray:
    """A data frame's text column is an array of objects."""
    array = np.asarray(column)
    return array.astype(str) if array.dtype == object and all(isinstance(item, str) for item in array.flat) else array


class Owned(NamedTuple):
    """Rows, each with its client."""

    x: np.ndarray
    labels: Categories
    owners: Categories
    partition: Partition | None


def deal(samples: Samples, data: DataSettings, partition: Partition | None, seed: int) -> Owned:
    x, labels, owners = samples
    if not isinstance(partition, Partition | None):
        raise ValueError(f"partition must be one such as Iid() or Dirichlet(alpha=0.5), not {partition!r}")
    if owners and partition:
        raise ValueError("the data says whose each row is, so it takes no partition; leave out one of the two")
    if not owners:
        partition = (partition or Dirichlet()).fitted(len(x))
        owners = Categories(partition(labels.codes, generator(seed, "partition")), partition.names)
        x = partition.as_held(x, owners.codes)
    sizes = np.bincount(owners.codes[owners.codes >= 0], minlength=len(owners.names))
    if not (large := sizes >= data.min_rows).any():
        raise ValueError(f"data.min_rows is {data.min_rows:,}, but the largest client has {sizes.max():,} rows")
    if not (used := (owners.codes >= 0) & large[owners.codes]).all():
        x, labels = x[used], labels._replace(codes=labels.codes[used])
    renumbered = (large.cumsum() - 1)[owners.codes[used]]
    return Owned(x, labels, Categories(renumbered, list(compress(owners.names, large))), partition)


def federate(
    rows: Owned,
    data: DataSettings,
    seed: int,
    sequences: bool,
    drift: Drift | None = None,
    left_out: int | str | None = None,
) -> Federation:
    """The client `left_out` neither trains nor tests, and has no part in the preprocessing."""
    x, labels, owners, partition = rows
    sizes = np.bincount(owners.codes)
    tested = _test_rows(sizes, owners.names, data, seed)
    ranks = random_ranks(owners.codes, generator(seed, "test split"))
    if left_out is not None:
        at = owners.names.index(left_out)
        tested[at] = sizes[at]
    is_test = ranks < tested[owners.codes]
    order = np.lexsort((ranks, owners.codes, is_test))

    if sequences and _holds_tokens(x):
        preprocessing, vocabulary, inputs = None, _vocabulary(x), torch.from_numpy(x[order].astype(np.int64))
    else:
        preprocessing = _preprocessing(x, np.flatnonzero(~is_test), data, sequences)
        vocabulary, inputs = None, preprocessing(x, order)

    counts = np.concatenate([sizes - tested, tested]).tolist()
    columns = inputs.split(counts), torch.from_numpy(labels.codes[order]).split(counts)
    pairs: list[tuple[Tensor, Tensor] | Drifting] = list(zip(*columns, strict=True))
    if drift:
        if preprocessing is None:
            raise ValueError("drift replaces features, and does not work on token ids")
        later = preprocessing(*drift.replacements(x, labels._replace(codes=labels.codes[order]), is_test[order], seed))
        pairs = [Drifting(*three, drift.rate) for three in zip(*columns, later.split(counts), strict=True)]
    train, test = (
        {name: pair for name, pair in zip(owners.names, half, strict=True) if len(pair[1])}
        for half in (pairs[: len(sizes)], pairs[len(sizes) :])
    )
    unseen, shape = None if left_out is None else test.pop(left_out), tuple(inputs.shape[1:])
    return Federation(train, test or None, labels.names, shape, vocabulary, preprocessing, partition, unseen)


def _test_rows(sizes: np.ndarray, names: Sequence[int | str], data: DataSettings, seed: int) -> np.ndarray:
    """How many of each client's rows are for testing."""
    if data.test_clients is None:
        if data.test_share and sizes.max() < 2:
            raise ValueError("every client has a single row, so none is left to test on; use fewer clients")
        return np.minimum(np.maximum(np.rint(data.test_share * sizes), data.test_share > 0), sizes - 1).astype(np.int64)
    tested = np.zeros_like(sizes)
    if isinstance(data.test_clients, tuple):
        chosen = [position("test client", name, names, "clients") for name in data.test_clients]
    else:
        count = min(max(round(data.test_clients * len(sizes)), 1), max(len(sizes) - 1, 1))
        chosen = generator(seed, "test clients").permutation(len(sizes))[:count].tolist()
    tested[chosen] = sizes[chosen]
    if tested.sum() == sizes.sum():
        raise ValueError(f"data.test_clients holds out all {len(sizes):,} clients, so none is left to train")
    return tested


def _preprocessing(x: np.ndarray, trained: np.ndarray, data: DataSettings, sequences: bool) -> Preprocessing:
    if data.standardise == "imagenet":
        return Preprocessing.imagenet(x)
    return Preprocessing.fit(x, trained, sequences) if data.standardise else Preprocessing.identity(x)


def _holds_tokens(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.dtype.kind in "iu"


def _vocabulary(x: np.ndarray) -> int:
    if x.min() < 0 or x.max() >= _LARGEST_VOCABULARY:
        raise ValueError(
            f"token ids must lie from 0 to {_LARGEST_VOCABULARY - 1:,}, but lie from {x.min():,} to {x.max():,}; "
            "store measurements as floats"
        )
    return int(x.max()) + 1
