"""How well a model serves its clients."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fedweave.core.server import Failure
from fedweave.engine.clients import Clients

METRICS = ("accuracy", "accuracy_std", "accuracy_worst10", "test_loss")

_CLIENT_COLUMNS = {
    "train_rows": pl.Int64,
    "test_rows": pl.Int64,
    "accuracy": pl.Float64,
    "test_loss": pl.Float64,
    "failed_updates": pl.Int64,
    "last_failure": pl.String,
}


class Scored(NamedTuple):
    """One evaluation."""

    clients: np.ndarray
    losses: np.ndarray
    accuracies: np.ndarray


def per_client(scores: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each client's mean loss and accuracy. The accuracy is NaN where the targets are not class labels."""
    loss, right, asked = scores.T
    return loss / sizes, np.divide(right, asked, out=np.full(len(asked), np.nan), where=asked > 0)


def summarise(losses: np.ndarray, accuracies: np.ndarray) -> dict[str, float | None]:
    """Every client counts the same, whatever its size."""
    losses, accuracies = losses[np.isfinite(losses)], np.sort(accuracies[~np.isnan(accuracies)])
    figures: dict[str, float | None] = dict.fromkeys(METRICS)
    if len(losses):
        figures["test_loss"] = float(losses.mean())
    if len(accuracies):
        figures["accuracy"] = float(accuracies.mean())
        figures["accuracy_std"] = float(accuracies.std())
        figures["accuracy_worst10"] = float(accuracies[: math.ceil(len(accuracies) / 10)].mean())
    return figures


def client_table(train: Clients, test: Clients | None, scored: Scored | None, failures: list[Failure]) -> pl.DataFrame:
    """A row for every client that has training or test data."""
    rows: dict[Any, dict[str, Any]] = defaultdict(lambda: {"train_rows": 0, "test_rows": 0, "failed_updates": 0})
    for clients in filter(None, (train, test)):
        for name, size in zip(clients.names, clients.sizes.tolist(), strict=True):
            rows[name][f"{clients.purpose}_rows"] = size
    if test and scored:
        for client, loss, accuracy in zip(*(column.tolist() for column in scored), strict=True):
            rows[test.names[client]] |= {"accuracy": accuracy, "test_loss": loss}
    for failure in failures:
        row = rows[train.names[failure.client]]
        row |= {"failed_updates": row["failed_updates"] + 1, "last_failure": failure.reason}
    names = list(rows) if all(type(name) is int for name in rows) else list(map(str, rows))
    table = pl.DataFrame(list(rows.values()), schema=_CLIENT_COLUMNS).fill_nan(None)
    return table.insert_column(0, pl.Series("client", names))
