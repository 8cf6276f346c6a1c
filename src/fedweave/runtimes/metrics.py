"""How well a model serves its clients."""

import math

import numpy as np
import polars as pl

from fedweave.engine.clients import Clients

METRICS = ("accuracy", "accuracy_std", "accuracy_worst10", "test_loss")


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


def client_table(test: Clients, clients: np.ndarray, losses: np.ndarray, accuracies: np.ndarray) -> pl.DataFrame:
    names = [test.names[client] for client in clients]
    return pl.DataFrame(
        {
            "client": names if all(type(name) is int for name in names) else list(map(str, names)),
            "test_rows": test.sizes[clients],
            "accuracy": accuracies,
            "test_loss": losses,
        }
    ).fill_nan(None)
