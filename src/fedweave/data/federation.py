"""Rows, split over clients and into training and test data."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.core.drifting import Drifting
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
    """Leaves out clients of one row, which only train."""
    classes: Sequence[int | str]
    """What the labels 0, 1, ... stand for."""
    shape: tuple[int, ...]
    """Of one row of inputs."""
    vocabulary: int | None
    """The number of token ids, where the inputs are tokens."""
    preprocessing: Preprocessing | None
    partition: Partition | None
    """With its defaults worked out, or `None` where the data names its clients."""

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
        settings: `features`, `label`, `client`, `test_share` and `standardise`, as in an experiment's `[data]`.
    """
    data = DataSettings(path=fspath(path), **settings)
    return federate(data.read(), data, partition, seed, sequences, drift)


def split_clients(
    x: Any,
    y: Any,
    *,
    client: Any = None,
    partition: Partition | None = None,
    seed: int = 0,
    sequences: bool = False,
    test_share: float = 0.2,
    standardise: bool = True,
) -> Federation:
    """`load_clients` for arrays in memory. `client` holds each row's client."""
    owners = None if client is None else Categories.of(_array(client), "client")
    samples = make_samples(np.asarray(x), Categories.of(_array(y), "y"), owners)
    return federate(samples, DataSettings(test_share=test_share, standardise=standardise), partition, seed, sequences)


def _array(column: Any) -> np.ndarray:
    """A data frame's text column is an array of objects."""
    array = np.asarray(column)
    return array.astype(str) if array.dtype == object and all(isinstance(item, str) for item in array.flat) else array


def federate(
    samples: Samples,
    data: DataSettings,
    partition: Partition | None,
    seed: int,
    sequences: bool,
    drift: Drift | None = None,
) -> Federation:
    x, labels, owners = samples
    if not isinstance(partition, Partition | None):
        raise ValueError(f"partition must be one such as Iid() or Dirichlet(alpha=0.5), not {partition!r}")
    if owners and partition:
        raise ValueError("the data says whose each row is, so it takes no partition; leave out one of the two")
    if not owners:
        partition = (partition or Dirichlet()).fitted(len(x))
        dealt = partition(labels.codes, generator(seed, "partition"))
        if not (used := dealt >= 0).all():
            x, labels, dealt = x[used], labels._replace(codes=labels.codes[used]), dealt[used]
        owners = Categories(dealt, list(range(partition.clients or 0)))
    sizes = np.bincount(owners.codes, minlength=len(owners.names))
    tested = np.minimum(np.maximum(np.rint(data.test_share * sizes), data.test_share > 0), sizes - 1).astype(np.int64)
    ranks = random_ranks(owners.codes, generator(seed, "test split"))
    if data.test_share and sizes.max() < 2:
        raise ValueError("every client has a single row, so none is left to test on; use fewer clients")
    is_test = ranks < tested[owners.codes]
    order = np.lexsort((ranks, owners.codes, is_test))

    if sequences and _holds_tokens(x):
        preprocessing, vocabulary, inputs = None, _vocabulary(x), torch.from_numpy(x[order].astype(np.int64))
    else:
        trained = np.flatnonzero(~is_test)
        preprocessing = Preprocessing.fit(x, trained, sequences) if data.standardise else Preprocessing.identity(x)
        vocabulary, inputs = None, preprocessing(x, order)

    counts = np.maximum(np.concatenate([sizes - tested, tested]), 0).tolist()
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
    return Federation(train, test or None, labels.names, tuple(inputs.shape[1:]), vocabulary, preprocessing, partition)


def _holds_tokens(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.dtype.kind in "iu"


def _vocabulary(x: np.ndarray) -> int:
    if x.min() < 0 or x.max() >= _LARGEST_VOCABULARY:
        raise ValueError(
            f"token ids must lie from 0 to {_LARGEST_VOCABULARY - 1:,}, but lie from {x.min():,} to {x.max():,}; "
            "store measurements as floats"
        )
    return int(x.max()) + 1
