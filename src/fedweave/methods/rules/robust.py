"""The coordinate-wise trimmed mean and median: Yin et al., arXiv 1803.01498."""

import math
import warnings
from abc import abstractmethod
from typing import Any

from pydantic import Field
from torch import Tensor

from fedweave.core.linalg import middle_means
from fedweave.core.parts import Rule
from fedweave.core.schedule import Schedule
from fedweave.core.updates import Updates

_FEWEST = 3


class Trimming(Rule):
    """Every client counts the same, since a bad one may also claim any size."""

    reads_weights = False

    @abstractmethod
    def trimmed(self, rows: int) -> int:
        """How many values to drop at each end, if there are that many."""

    def check(self, schedule: Schedule) -> None:
        if (most := schedule.most_updates) and most < _FEWEST:
            raise ValueError(
                f"{self.title} needs {_FEWEST} updates in a step to outvote a bad one, and this schedule "
                f"{schedule.title} takes {most}; use a larger cohort or buffer"
            )

    def direction(self, updates: Updates, state: Any) -> tuple[Tensor, Any]:
        rows = len(updates)
        if rows < _FEWEST:
            warnings.warn(f"a step has under {_FEWEST} updates, so {self.title} cannot outvote a bad one", stacklevel=2)
        return middle_means(updates.matrix, updates.groups, min(self.trimmed(rows), (rows - 1) // 2)), state


class Median(Trimming):
    """Each parameter's median over the clients, which withstands bad updates from fewer than half of them."""

    kind = "median"

    def trimmed(self, rows: int) -> int:
        return rows


class TrimmedMean(Trimming):
    """Each parameter's mean over the clients, without its largest and smallest values."""

    kind = "trimmed-mean"
    share: float = Field(default=0.1, ge=0, le=0.5, description="Dropped at each end, rounded up to whole clients.")

    def trimmed(self, rows: int) -> int:
        return math.ceil(round(self.share * rows, 6))
