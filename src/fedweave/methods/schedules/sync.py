"""Synchronous rounds."""

from typing import Any

import numpy as np
from pydantic import Field

from fedweave.core.parts import Roster, Schedule


class Sync(Schedule):
    """Each round, a uniformly drawn cohort trains, and the server waits for all of it."""

    kind = "sync"
    cohort: int = Field(default=100, ge=1, description="Clients per round, or all of them where there are fewer.")

    def select(self, roster: Roster, random: np.random.Generator, state: Any) -> tuple[list[int], Any]:
        if roster.in_flight or roster.buffered:
            return [], state
        chosen = random.choice(roster.clients, min(self.cohort, len(roster.clients)), replace=False)
        return sorted(chosen.tolist()), state

    def ready(self, roster: Roster, state: Any) -> bool:
        return not roster.in_flight
