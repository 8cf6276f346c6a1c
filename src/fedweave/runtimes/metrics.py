"""How well a model serves its clients."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedweave.core.flat import Snapshot
from fedweave.core.local import Upload
from fedweave.core.measures import Measure
from fedweave.core.stored import storable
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
RESERVED = {
    *METRICS,
    *("round", "seconds", "clients", "failed", "lost", "discarded", "virtual_time", "trips", "bytes_sent", "staleness"),
    *("client", "domain", "method", "seed", "status", "loss", "updates", "slowness", "engine", "epsilon", "train_loss"),
    *("nominal_epsilon", "delta", "noise_multiplier", "mechanism", "privacy", "cluster", "tested"),
}
"""Columns of the history and of the other tables, which no metric may take."""

_INDEX_BYTES = 4


@storable
class Scored(NamedTuple):
    """One evaluation."""

    clients: np.ndarray
    figures: dict[str, np.ndarray]
    """By measure, each of those clients' value."""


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
        figures["accuracy_worst10"] = _lowest_tenth(accuracies)
        figures["accuracy_pooled"] = float(accuracies @ sizes / sizes.sum())
        figures |= zip(_PERCENTILES, np.percentile(1 - accuracies, list(_PERCENTILES.values())).tolist(), strict=True)
    return figures


def summarise_metric(measure: Measure, values: np.ndarray, pooled: float) -> dict[str, float | None]:
    values = values[~np.isnan(values)]
    return {
        measure.name: float(values.mean()) if len(values) else None,
        measure.worst: measure.sign * _lowest_tenth(measure.sign * values) if len(values) else None,
        measure.pooled: None if math.isnan(pooled) else float(pooled),
    }


def _lowest_tenth(values: np.ndarray) -> float:
    return float(np.sort(values)[: math.ceil(len(values) / 10)].mean())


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
