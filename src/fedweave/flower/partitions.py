"""Flower Datasets' partitions as clients. Its package is never imported, so that any release of it will do."""

from typing import Any

from fedweave.core.errors import unknown
from fedweave.data.dealing import deal
from fedweave.data.federation import Federation, federate
from fedweave.data.hub import read_parts
from fedweave.data.settings import DataSettings


def load_partitions(
    source: Any, *, split: str | None = None, seed: int = 0, sequences: bool = False, **settings: Any
) -> Federation:
    """Make a client of each partition, named by its id.

    Args:
        source: a `FederatedDataset`, or a `Partitioner` that has been given its dataset.
        split: which of a `FederatedDataset`'s splits, if it partitions several.
        seed, sequences, settings: as for `load_clients`, such as `label` and `test_share`.
    """
    if taken := [key for key in ("path", "subset", "client", "partition") if key in settings]:
        raise ValueError(f"the partitions already say which rows each client has, so {taken[0]} does not apply")
    data, partitioner = DataSettings(path="the partitions", **settings), _partitioner_of(source, split)
    samples = read_parts([partitioner.load_partition(at) for at in range(partitioner.num_partitions)], data)
    return federate(deal(samples, data, None, seed), data, seed, sequences)


def _partitioner_of(source: Any, split: str | None) -> Any:
    # Asking the instance would download its data, and hide an AttributeError from that.
    if hasattr(type(source), "partitioners"):
        by_split = source.partitioners
        if split is None and len(by_split) != 1:
            raise ValueError(f"name one of the partitioned splits with split=: {', '.join(by_split)}")
        if split is not None and split not in by_split:
            raise unknown("partitioned split", split, by_split)
        return by_split[split or next(iter(by_split))]
    if isinstance(source, type) or not hasattr(source, "is_dataset_assigned"):
        raise ValueError(f"expected a FederatedDataset or a Partitioner of flwr_datasets, not {source!r:.80}")
    if split is not None:
        raise ValueError("a Partitioner has one dataset, so split does not apply")
    if not source.is_dataset_assigned():
        raise ValueError("the partitioner has no rows yet; set its `dataset` first")
    return source
