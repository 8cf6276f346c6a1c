"""How near recovered rows are to the real ones."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from fedweave.runs.audit.attack import Recovered

_PAIRS_SHOWN = 5
_LEAST_ERROR = 1e-10  # caps the PSNR at 100 dB


class Likeness(NamedTuple):
    figures: dict[str, float | None]
    pairs: list[tuple[Tensor, Tensor]]
    """The closest real and recovered rows."""


def likeness(clients: Sequence[Recovered], span: float) -> Likeness:
    """Errors are per value, as shares of `span`, which is the range of the data. Every client counts the same."""
    nearest = [_nearest(client.found_x, client.x) for client in clients]
    strangers = [[other.x[: len(own.found_x)] for other in clients if other is not own] for own in clients]
    errors = {
        "": [error for error, _ in nearest],
        "_noise": [_nearest(client.noise_x, client.x)[0] for client in clients],
        "_other_clients": [_nearest(torch.cat(x), own.x)[0] for x, own in zip(strangers, clients, strict=True) if x],
    }
    figures: dict[str, float | None] = {}
    for control, by_client in errors.items():
        mse = fmean(float(each.mean()) for each in by_client) / span**2 if by_client else None
        figures |= {f"mse{control}": mse, f"psnr{control}": mse and -10 * math.log10(max(mse, _LEAST_ERROR))}
    figures["labels"] = fmean(_label_match(client.found_y, client.y) for client in clients)
    figures["labels_guessed"] = fmean(_overlap(torch.ones_like(each.found_y), each.y) for each in clients)
    matches = [
        (error, client.x[row], found)
        for client, (distances, rows) in zip(clients, nearest, strict=True)
        for error, row, found in zip(distances.tolist(), rows.tolist(), client.found_x, strict=True)
    ]
    return Likeness(figures, [(real, found) for _, real, found in sorted(matches, key=lambda m: m[0])[:_PAIRS_SHOWN]])


def _nearest(found: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """For each found row, the mean squared error to the nearest real one, and which that is."""
    distances, rows = torch.cdist(found.flatten(1).double(), real.flatten(1).double()).min(1)
    return distances.square() / real[0].numel(), rows


def _label_match(probabilities: Tensor, labels: Tensor) -> float:
    return float(probabilities.mean(0).argmax() == labels[0]) if len(labels) == 1 else _overlap(probabilities, labels)


def _overlap(weights: Tensor, labels: Tensor) -> float:
    """What the classes' shares have in common."""
    real = torch.bincount(labels, minlength=weights.shape[1]) / len(labels)
    return float(torch.minimum(weights.sum(0) / weights.sum(), real).sum())
