"""How near recovered rows are to the real ones."""

import heapq
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedweave.runs.audit.attack import Recovered

_PAIRS_SHOWN = 5
_LEAST_ERROR = 1e-10  # caps the PSNR at 100 dB


class Likeness(NamedTuple):
    figures: dict[str, float | None]
    pairs: list[tuple[Tensor, Tensor]]
    """The closest real and recovered rows."""


def likeness(clients: Sequence[Recovered], span: float) -> Likeness:
    """Errors are per value, as shares of `span`, which is the range of the data. Every client counts the same."""
    strangers = [[other.x[: len(own.found_x)] for other in clients if other is not own] for own in clients]
    candidates = {
        "": [(client.found_x, client.x) for client in clients],
        "_noise": [(client.noise_x, client.x) for client in clients],
        "_other_clients": [(torch.cat(x), own.x) for x, own in zip(strangers, clients, strict=True) if x],
    }
    figures: dict[str, float | None] = {}
    for control, pairs in candidates.items():
        mse = fmean(_least_error(*pair) for pair in pairs) / span**2 if pairs else None
        correlation = fmean(float(_correlations(*pair).amax(1).mean()) for pair in pairs) if pairs else None
        psnr = None if mse is None else -10 * math.log10(max(mse, _LEAST_ERROR))
        figures |= {f"correlation{control}": correlation, f"mse{control}": mse, f"psnr{control}": psnr}
    figures["labels"] = fmean(_label_match(client.found_y, client.y) for client in clients)
    figures["labels_guessed"] = fmean(_overlap(torch.ones_like(each.found_y), each.y) for each in clients)
    matches = [
        (float(value), real, client.found_x[row])
        for client in clients
        for real, value, row in zip(client.x, *_correlations(client.found_x, client.x).max(0), strict=True)
    ]
    return Likeness(
        figures, [(real, found) for _, real, found in heapq.nlargest(_PAIRS_SHOWN, matches, lambda m: m[0])]
    )


def _least_error(found: Tensor, real: Tensor) -> float:
    """The mean squared error between a found row and the nearest real one."""
    distances = torch.cdist(found.flatten(1).double(), real.flatten(1).double()).amin(1)
    return float(distances.square().mean()) / real[0].numel()


def _correlations(found: Tensor, real: Tensor) -> Tensor:
    """Unlike the error, these see a faint or grainy copy for what it is."""
    first, second = (F.normalize(rows - rows.mean(1, keepdim=True)) for rows in (found.flatten(1), real.flatten(1)))
    return first @ second.T


def _label_match(probabilities: Tensor, labels: Tensor) -> float:
    return float(probabilities.mean(0).argmax() == labels[0]) if len(labels) == 1 else _overlap(probabilities, labels)


def _overlap(weights: Tensor, labels: Tensor) -> float:
    """What the classes' shares have in common."""
    real = torch.bincount(labels, minlength=weights.shape[1]) / len(labels)
    return float(torch.minimum(weights.sum(0) / weights.sum(), real).sum())
