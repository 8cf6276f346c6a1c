"""The result's tables of clients."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from fedweave.core.measures import Measure
from fedweave.engine.clients import Clients
from fedweave.engine.job import Job
from fedweave.engine.rows import known_labels
from fedweave.runtimes.metrics import Scored
from fedweave.runtimes.setbacks import Tally

_SIZES = {"train_rows": pl.Int64, "test_rows": pl.Int64}
_TURNS = {"slowness": pl.Float64, "updates": pl.Int64, "failed_updates": pl.Int64, "last_failure": pl.String}


def client_table(
    job: Job,
    scored: Scored | None,
    tally: Tally,
    slowness: np.ndarray,
    measures: Sequence[Measure],
    domains: Mapping[Any, object] | None,
) -> pl.DataFrame:
    """A row for every client that has training or test data; of a lazy population, for those that were built."""
    train, test, counts = job.train, job.test, dict.fromkeys((*_SIZES, "updates", "failed_updates"), 0)
    rows: dict[Any, dict[str, Any]] = defaultdict(counts.copy)
    for client in _listed(train):
        own = {"train_rows": train.sizes.item(client), "slowness": slowness.item(client)}
        rows[train.names[client]] |= own | {"updates": tally.updates.get(client, 0)}
    if test:
        for client in _listed(test):
            rows[test.names[client]]["test_rows"] = test.sizes.item(client)
    if test and scored:
        for name, values in scored.figures.items():
            for client, value in zip(scored.clients.tolist(), values.tolist(), strict=True):
                rows[test.names[client]][name] = value
    for failure in tally.failures:
        row = rows[train.names[failure.client]]
        row |= {"failed_updates": row["failed_updates"] + 1, "last_failure": failure.reason}
    schema = _SIZES | {measure.name: pl.Float64 for measure in measures} | _TURNS
    table = pl.DataFrame(list(rows.values()), schema=schema).fill_nan(None).insert_column(0, _names(list(rows)))
    if domains:
        own_domains = [str(domains[name]) if name in domains else None for name in rows]
        table.insert_column(1, pl.Series("domain", own_domains, pl.String))
    return table


def label_table(train: Clients, classes: Sequence[object]) -> pl.DataFrame:
    """Leaves out the clients whose labels only a pass over their rows would show."""
    known = {} if train.is_lazy or not classes else {at: known_labels(rows) for at, rows in train.rows.items()}
    labels = {at: y.numpy().astype(np.int64) for at, y in known.items() if y is not None and y.ndim == 1}
    owners = np.repeat(np.array(list(labels), np.int64), list(map(len, labels.values())))
    joined = np.concatenate([np.empty(0, np.int64), *labels.values()])
    pairs, rows = np.unique(
        (owners * len(classes) + joined)[(joined >= 0) & (joined < len(classes))], return_counts=True
    )
    clients, codes = np.divmod(pairs, max(len(classes), 1))
    names = pl.Series("class", list(map(str, classes)), pl.String).gather(codes)
    return pl.DataFrame([_names([train.names[at] for at in clients.tolist()]), names, pl.Series("rows", rows)])


def _names(names: list[Any]) -> pl.Series:
    numbered = all(type(name) is int and abs(name) < 2**63 for name in names)
    return pl.Series("client", names, pl.Int64) if numbered else pl.Series("client", list(map(str, names)))


def _listed(clients: Clients) -> Sequence[int]:
    return np.flatnonzero(clients.sizes).tolist() if clients.is_lazy else range(len(clients.names))
