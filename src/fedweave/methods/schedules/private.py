"""What synchronous and buffered schedules become under privacy."""

from collections.abc import Callable
from typing import Any

from fedweave.core.messages import Task
from fedweave.core.schedule import Roster
from fedweave.methods.schedules.buffered import Buffered
from fedweave.methods.schedules.sync import Sync
from fedweave.privacy.entropy import Stream
from fedweave.privacy.secure.uploads import is_balanced


class Sampled(Sync):
    """Each client is in a round with the chance `rate`, independently and secretly. A round may be empty."""

    rate: float
    seed: int | None

    def select(self, roster: Roster, state: Any) -> tuple[list[int], Any]:
        draws = Stream.fresh(self.seed, "cohort", roster.version).uniform(len(roster.clients))
        return roster.clients[draws <= self.rate].tolist(), state

    def ready(self, roster: Roster, state: Any) -> bool:
        return not roster.in_flight


class Balanced(Buffered):
    """Goes on buffering while key holders would refuse the batch, because one update has most of its weight."""

    limit: int
    """At this many, the heaviest is dropped."""
    weigh: Callable[[Task], float]

    def ready(self, roster: Roster, state: Any) -> bool:
        return super().ready(roster, state) and is_balanced(list(map(self.weigh, roster.buffered.values())))

    def batch(self, roster: Roster, state: Any) -> list[Task]:
        return list(roster.buffered.values())

    def surplus(self, roster: Roster, state: Any) -> list[Task]:
        is_stuck = len(roster.buffered) >= self.limit and not self.ready(roster, state)
        return [max(roster.buffered.values(), key=self.weigh)] if is_stuck else []
