"""Synchronous rounds."""

import math
from typing import Any, Self

import numpy as np
from pydantic import Field

from fedweave.core.schedule import Roster, Schedule


class Sync(Schedule):
    """Each round, a uniformly drawn cohort trains, and the server waits for it."""

    kind = "sync"
    abandons = synchronous = True
    cohort: int = Field(default=100, ge=1, description="Clients per round, or all of them where there are fewer.")
    over_selection: float = Field(
        default=0.0, ge=0, description="Start this share more, such as 0.3, and keep the first `cohort` to finish."
    )

    @property
    def most_updates(self) -> int:
        return self.cohort

    def fitted(self, has_data: np.ndarray) -> Self:
        if self.over_selection and self.cohort >= (clients := int(has_data.sum())):
            raise ValueError(
                f"over-selection needs spare clients; lower the schedule's cohort below the {clients:,} there are"
            )
        return self

    def turns_needed(self, rounds: int, clients: int) -> int:
        return math.ceil(rounds * min(self.cohort, clients) / clients)

    def select(self, roster: Roster, state: Any) -> tuple[list[int], Any]:
        clients = roster.present
        started = math.ceil(round(min((1 + self.over_selection) * self.cohort, len(clients)), 6))
        if roster.turns_left is None:
            return draw_cohort(clients, started, roster.random()), state
        left = roster.turns_left[clients]  # those with most go first, so that all last until the end
        chosen = np.argpartition(roster.random().random(len(left)) - left, started - 1)[:started]
        return sorted(clients[chosen[left[chosen] > 0]].tolist()), state

    def ready(self, roster: Roster, state: Any) -> bool:
        return not roster.in_flight or len(roster.buffered) >= self.cohort


def draw_cohort(clients: np.ndarray, size: int, random: np.random.Generator) -> list[int]:
    return sorted(random.choice(clients, min(size, len(clients)), replace=False).tolist())
