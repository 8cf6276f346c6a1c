"""Going back to raw updates, once they are nearer the truth than the estimates are."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fedweave.core.replay import Synthetic
from fedweave.core.stored import storable

_MARGIN, _ROUNDS_IN_A_ROW, _BLEND_SHARE = 0.9, 3, 0.1


@storable
class Pending(NamedTuple):
    """An estimate that awaits the client's true update from a model at least as new."""

    version: int
    data: Synthetic
    raw: Tensor
    offset: Tensor
    """The estimate, less the replay on `data`."""


@storable
@dataclass
class Switch:
    losing_streak: int = 0
    since: int | None = None

    def judge(self, version: int, raw_error: float, estimate_error: float) -> None:
        """Takes the L1 errors, summed over a round's measurements."""
        self.losing_streak = self.losing_streak + 1 if raw_error < _MARGIN * estimate_error else 0
        if self.since is None and self.losing_streak >= _ROUNDS_IN_A_ROW:
            self.since = version

    def share(self, version: int) -> float:
        """The estimate's share of the blend."""
        if self.since is None:
            return 1.0
        return max(1 - (version - self.since) / max(_BLEND_SHARE * self.since, 1), 0.0)
