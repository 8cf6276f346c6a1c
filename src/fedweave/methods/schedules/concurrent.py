"""What schedules in which nobody waits have in common."""

from itertools import islice
from typing import Any

import numpy as np
from pydantic import Field

from fedweave.core.messages import Task
from fedweave.core.schedule import Roster, Schedule
from fedweave.methods.staleness import polynomial

_DRAWN_AHEAD = 1024  # making a generator for every trip would cost a small model a tenth of its time
_LEAST_IDLE = 1 / 8


class Concurrent(Schedule):
    """Keeps `concurrency` clients training, drawn uniformly from those that neither train nor wait in the buffer."""

    refills = True
    concurrency: int | None = Field(default=None, ge=1, description="The most clients that train at once.")
    exponent: float = Field(default=0.5, ge=0, description="A late update counts `(1 + staleness)^-exponent`.")
    max_staleness: int | None = Field(default=None, ge=0, description="Discard updates that are staler than this.")

    @property
    def most_updates(self) -> int | None:
        return 1

    @property
    def fewest_updates(self) -> int:
        return self.most_updates or 1

    @property
    def versions_in_use(self) -> int:
        return max((self.concurrency or 1) // self.fewest_updates, 1)

    def turns_needed(self, rounds: int, clients: int) -> int:
        """Even if the fastest clients use up theirs, enough others are left to fill the last buffer."""
        return min((rounds - 1) * self.fewest_updates // (clients - self.fewest_updates + 1) + 1, rounds)

    def select(self, roster: Roster, state: list[int] | None) -> tuple[list[int], list[int] | None]:
        """The state is candidates that were drawn ahead."""
        assert self.concurrency
        idle = len(roster.clients) - len(roster.busy)
        wanted = min(self.concurrency - len(roster.in_flight), idle)
        if wanted <= 0:
            return [], state
        if idle < _LEAST_IDLE * len(roster.clients):  # most candidates would be busy
            others = np.setdiff1d(roster.clients, list(roster.busy), assume_unique=True)
            return roster.random().choice(others, wanted, replace=False).tolist(), state
        candidates, chosen, random = state or [], dict[int, None](), None
        while len(chosen) < wanted:
            if not candidates:
                random = random or roster.random()
                candidates = random.choice(roster.clients, _DRAWN_AHEAD).tolist()
            if (client := candidates.pop()) not in roster.busy:
                chosen[client] = None
        return list(chosen), candidates

    def ready(self, roster: Roster, state: Any) -> bool:
        return len(roster.buffered) >= self.fewest_updates

    def batch(self, roster: Roster, state: Any) -> list[Task]:
        return list(islice(roster.buffered.values(), self.most_updates))

    def admits(self, staleness: int) -> bool:
        return self.max_staleness is None or staleness <= self.max_staleness

    def discount(self, staleness: int) -> float:
        return polynomial(staleness, self.exponent)

    def weight(self, size: int) -> float:
        return 1.0
