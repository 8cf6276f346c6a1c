"""FedLF: Pan et al., Layer-Wise Fair Federated Learning, AAAI 2024."""

import numpy as np
import torch
from torch import Tensor

from fedweave.core.parts import Need, Rule
from fedweave.core.updates import Updates
from fedweave.methods.rules.hull import NEGLIGIBLE, coordinates, cosines_of, nearest_in_hull
from fedweave.methods.rules.rescaling import as_long_as_mean

Seen = dict[int, tuple[int, Tensor | None]]
"""For each client, the round of its last update, and that update while it still counts."""


class FedLf(Rule):
    """FedLF: per layer, a direction against no recent client, which also brings the clients' losses closer."""

    kind = "fedlf"
    needs = Need.ROWS | Need.LOSSES

    def direction(self, updates: Updates, state: tuple[int, Seen] | None) -> tuple[Tensor, tuple[int, Seen]]:
        (now, seen), count, unfairness = state or (0, {}), len(updates), _unfairness(updates.losses_for(self))
        seen = seen | dict.fromkeys(updates.clients.tolist(), (now, None))
        seen = {
            client: (then, row if now - then <= len(seen) / count else None) for client, (then, row) in seen.items()
        }
        absent = [row for _, (_, row) in sorted(seen.items()) if row is not None]
        recent = Updates(torch.stack([*updates.matrix, *absent]), groups=updates.groups) if absent else updates
        grams = recent.grams()
        direction = recent.combine(np.stack([_layer(gram, unfairness) for gram in grams]))
        seen |= {
            client: (now, row.clone()) for client, row in zip(updates.clients.tolist(), updates.matrix, strict=True)
        }
        return as_long_as_mean(direction, recent.gram()[:count, :count], updates.emphasis), (now + 1, seen)


def _unfairness(losses: np.ndarray) -> np.ndarray:
    """The gradient of `-cos(losses, 1)` at unit length, or zero where the losses are equal."""
    unit = losses / (np.linalg.norm(losses) or 1.0)
    gradient = (unit * unit.sum() - unit.any()) / len(unit) ** 0.5
    return gradient / np.linalg.norm(gradient) if gradient @ gradient > NEGLIGIBLE else np.zeros(len(unit))


def _layer(gram: np.ndarray, unfairness: np.ndarray) -> np.ndarray:
    """One layer's result as coefficients of the rows, of which the cohort's come first."""
    usable, lengths, cosines = cosines_of(gram)
    factors, present = np.zeros(len(gram)), int(usable[: len(unfairness)].sum())
    if present:
        mixes, fair = np.eye(len(lengths)), np.pad(unfairness, (0, len(gram) - len(unfairness)))[usable]
        if (squared_length := fair @ cosines @ fair) > NEGLIGIBLE:
            mixes = np.column_stack([mixes, fair / squared_length**0.5])
        factors[usable] = mixes @ nearest_in_hull(coordinates(cosines) @ mixes) * lengths[:present].mean() / lengths
    return factors
