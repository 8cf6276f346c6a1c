"""What a client puts into a hidden sum, and what the server makes of the total."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedweave.core.errors import TrainingError

_BLOCK = 1024
_MARGIN = 1e-4  # more than float32 can lose in a block's sum of squares, and in scaling the update


def clipping_factors(updates: np.ndarray, clip: float | None) -> np.ndarray:
    """What brings each row within the length `clip`. A row that is not finite is set to zero."""
    whole = updates.shape[1] // _BLOCK * _BLOCK
    blocks, rest = updates[:, :whole].reshape(len(updates), -1, _BLOCK), updates[:, whole:]
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.vecdot(blocks, blocks).sum(1, np.float64) + np.vecdot(rest, rest)) * (1 + _MARGIN)
    updates[is_lost := ~np.isfinite(lengths)] = 0
    return np.where(is_lost, 0.0, clip / np.maximum(lengths, clip) if clip else 1.0)


class Appendix:
    """What a secure sum without noise carries behind the update: the client's size, and its float buffers.

    A buffer goes as its distance from the run's first value, so a constant stays exact. A variance can be far larger
    than any update, so that distance is sent as a whole number and a fraction.
    """

    def __init__(self, first: Mapping[str, Tensor], max_rows: int, bound: float) -> None:
        self._first = {name: each.double() for name, each in first.items() if each.is_floating_point()}
        self._max_rows, self._bound = max_rows, bound
        self.length = 1 + 2 * sum(each.numel() for each in self._first.values())

    def share(self, rows: int) -> float:
        return min(rows / self._max_rows, 1.0)

    def encode(self, rows: int, buffers: Mapping[str, Tensor], scale: int) -> np.ndarray:
        """For a sum that multiplies by `scale` and cuts toward zero, which leaves just the whole number."""
        moves = [(buffers[name].cpu() - first).flatten().nan_to_num(0, 0, 0) for name, first in self._first.items()]
        fraction, whole = np.modf(self.share(rows) * np.concatenate([np.empty(0), *map(Tensor.numpy, moves)]))
        if (largest := abs(whole).max(initial=0)) >= self._bound * scale - 1:
            raise TrainingError(
                f"a buffer has moved by {largest:.3g}, too far for a secure sum; standardise the features"
            )
        parts = [self._bound * self.share(rows)], (whole + np.sign(whole) / 2) / scale, self._bound * fraction
        return np.concatenate(parts)

    def decode(self, total: np.ndarray, scale: int, old: Mapping[str, Tensor]) -> tuple[float, Mapping[str, Tensor]]:
        """The sum of the shares, and the buffers' weighted means."""
        shares, (whole, fraction), buffers = total.item(0) / self._bound, np.split(total[1:], 2), dict(old)
        if shares and self._first:
            moves = torch.from_numpy((np.rint(whole * scale) + fraction / self._bound) / shares)
            sizes = [each.numel() for each in self._first.values()]
            for (name, first), move in zip(self._first.items(), moves.split(sizes), strict=True):
                buffers[name] = (first + move.view(first.shape)).to(old[name])
        return shares, buffers
