"""How well a model serves its clients."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fedweave.core.flat import Snapshot
from fedweave.core.local import Upload
from fedweave.core.server import Failure
from fedweave.engine.clients import Clients
from fedweave.methods.stages.superquantile import superquantile

_PERCENTILES = {"error_p50": 50, "error_p90": 90}

METRICS = (
    "accuracy",
    "accuracy_std",
    "accuracy_worst10",
    "accuracy_pooled",
    *_PERCENTILES,
    "test_loss",
    "test_loss_superquantile",
)

_INDEX_BYTES = 4
_CLIENT_COLUMNS = {
    "train_rows": pl.Int64,
    "test_rows": pl.Int64,
    "accuracy": pl.Float64,
    "test_loss": pl.Float64,
    "slowness": pl.Float64,
    "updates": pl.Int64,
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


def summarise(losses: np.ndarray, accuracies: np.ndarray, sizes: np.ndarray, tail: float) -> dict[str, float | None]:
    """Except in `accuracy_pooled`, every client counts the same, whatever its size."""
    sizes = sizes[~np.isnan(accuracies)]
    losses, accuracies = losses[np.isfinite(losses)], accuracies[~np.isnan(accuracies)]
    figures: dict[str, float | None] = dict.fromkeys(METRICS)
    if len(losses):
        figures["test_loss"] = float(losses.mean())
        figures["test_loss_superquantile"] = superquantile(losses, tail)
    if len(accuracies):
        figures["accuracy"] = float(accuracies.mean())
        figures["accuracy_std"] = float(accuracies.std())
        figures["accuracy_worst10"] = float(np.sort(accuracies)[: math.ceil(len(accuracies) / 10)].mean())
        figures["accuracy_pooled"] = float(accuracies @ sizes / sizes.sum())
        figures |= zip(_PERCENTILES, np.percentile(1 - accuracies, list(_PERCENTILES.values())).tolist(), strict=True)
    return figures


def merit(figures: Mapping[str, Any]) -> tuple[float, float]:
    """Orders evaluations: by accuracy over all rows, then by loss. A round with no evaluation comes last."""
    accuracy, loss = figures.get("accuracy_pooled"), figures.get("test_loss")
    return -math.inf if accuracy is None else accuracy, -math.inf if loss is None else -loss


def trip_bytes(model: Snapshot, upload: Upload | None) -> tuple[int, int]:
    """The payload of one download and of one upload. A sparse update also needs the places of its values."""
    weights = model.weights
    buffers = sum(buffer.nbytes for buffer in model.buffers.values() if buffer.is_floating_point())
    sent = upload.values_sent(len(weights)) if upload else len(weights)
    places = min(_INDEX_BYTES * sent, math.ceil(len(weights) / 8))  # as a list, or as a bit for each value
    return weights.nbytes + buffers, min(weights.nbytes, sent * weights.element_size() + places) + buffers


def client_table(
    train: Clients,
    test: Clients | None,
    scored: Scored | None,
    failures: list[Failure],
    slowness: np.ndarray,
    updates: Mapping[int, int],
) -> pl.DataFrame:
    """A row for every client that has training or test data; of a lazy population, for those that were built."""
    counts = dict.fromkeys(("train_rows", "test_rows", "updates", "failed_updates"), 0)
    rows: dict[Any, dict[str, Any]] = defaultdict(counts.copy)
    for client in _listed(train):
        own = {"train_rows": train.sizes.item(client), "slowness": slowness.item(client)}
        rows[train.names[client]] |= own | {"updates": updates.get(client, 0)}
    if test:
        for client in _listed(test):
            rows[test.names[client]]["test_rows"] = test.sizes.item(client)
    if test and scored:
        for client, loss, accuracy in zip(*(column.tolist() for column in scored), strict=True):
            rows[test.names[client]] |= {"accuracy": accuracy, "test_loss": loss}
    for failure in failures:
        row = rows[train.names[failure.client]]
        row |= {"failed_updates": row["failed_updates"] + 1, "last_failure": failure.reason}
    names = list(rows) if all(type(name) is int for name in rows) else list(map(str, rows))
    table = pl.DataFrame(list(rows.values()), schema=_CLIENT_COLUMNS).fill_nan(None)
    return table.insert_column(0, pl.Series("client", names))


def _listed(clients: Clients) -> Sequence[int]:
    return np.flatnonzero(clients.sizes).tolist() if clients.is_lazy else range(len(clients.names))
