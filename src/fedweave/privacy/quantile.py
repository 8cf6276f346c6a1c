"""Finding the tail of a cohort's losses from a sum of histograms, with no single loss revealed."""

import math
from typing import Literal, NamedTuple

import numpy as np


class Cut(NamedTuple):
    """What the server announces: the bin at the tail's edge, and how much of it belongs to the tail."""

    bin: int
    fraction: float


class Histogram(NamedTuple):
    form: Literal["tree", "flat"]
    bins: int
    """A power of two, for a tree."""
    bound: float
    """Greater losses fall into the last bin."""

    @property
    def levels(self) -> int:
        """A tree leaves out its root, which only counts the cohort."""
        return self.bins.bit_length() - 1 if self.form == "tree" else 1

    @property
    def length(self) -> int:
        return self._first(self.levels)

    @property
    def sensitivity(self) -> float:
        return math.sqrt(self.levels)

    def encode(self, loss: float) -> np.ndarray:
        """A client's vector, which is zero for a loss that is not finite."""
        vector = np.zeros(self.length)
        if math.isfinite(loss):
            vector[[self._first(level) + (self._bin(loss) >> level) for level in range(self.levels)]] = 1
        return vector

    def cut(self, total: np.ndarray, tail: float) -> Cut:
        """Where the highest `tail` clients begin, by the perhaps noisy sum of the vectors."""
        above = 0.0
        for edge in reversed(range(self.bins)):
            if (count := self._count_from(total, edge)) >= tail:
                return Cut(edge, (tail - above) / (count - above))
            above = count
        return Cut(0, 1.0)

    def factor(self, loss: float, cut: Cut) -> float:
        """What a client multiplies its update by."""
        if not math.isfinite(loss):
            return 0.0
        return cut.fraction if self._bin(loss) == cut.bin else float(self._bin(loss) > cut.bin)

    def _bin(self, loss: float) -> int:
        return min(math.floor(self.bins * min(max(loss / self.bound, 0), 1)), self.bins - 1)

    def _first(self, level: int) -> int:
        return 2 * (self.bins - (self.bins >> level)) if self.form == "tree" else level * self.bins

    def _count_from(self, total: np.ndarray, edge: int) -> float:
        """From the fewest entries that cover the bins from `edge` on."""
        count = 0.0
        while edge < self.bins:
            level = min((edge & -edge or self.bins).bit_length(), self.levels) - 1
            count, edge = count + total.item(self._first(level) + (edge >> level)), edge + (1 << level)
        return count
