"""Fixed delays: the setting in which Wang and Gao study staleness, arXiv 2309.13536."""

from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt

from fedweave.core.schedule import Roster, Schedule
from fedweave.core.settings import by_client
from fedweave.core.stored import storable

_LONGEST = 10**9


@storable
class _Rotation(NamedTuple):
    delays: np.ndarray
    distinct: list[int]


class Delayed(Schedule):
    """Cohorts rotate in index order, and a late client delivers on each of its turns, from an old model."""

    kind = "delayed"
    cohort: int = Field(default=10, ge=1, description="Clients per round, or all of them where there are fewer.")
    delays: dict[NonNegativeInt, Annotated[int, Field(ge=0, le=_LONGEST)]] | None = Field(
        default=None,
        description="Rounds late, by client index. Default: its slowness on the clock, rounded, less 1.",
    )

    @property
    def most_updates(self) -> int:
        return self.cohort

    def fitted(self, has_data: np.ndarray) -> Self:
        self._given(len(has_data))
        return self

    def select(self, roster: Roster, state: _Rotation | None) -> tuple[list[int], _Rotation]:
        state = state or self._rotation(roster)
        size, chosen = min(self.cohort, len(roster.clients)), []
        for delay in state.distinct:  # a late client starts now for the turn that it has `delay` rounds from now
            first = (roster.version + delay) * size % len(roster.clients)
            turn = roster.clients.take(first + np.arange(size), mode="wrap")
            chosen += turn[state.delays[turn] == delay].tolist()
        return chosen, state

    def ready(self, roster: Roster, state: _Rotation) -> bool:
        return all(task.version + task.delay > roster.version for task in roster.in_flight.values())

    def delay(self, client: int, state: _Rotation) -> int:
        return int(state.delays[client])

    def _rotation(self, roster: Roster) -> _Rotation:
        of_clock = (np.rint(roster.slowness) - 1).clip(0, _LONGEST).astype(np.int64)
        delays = of_clock if self.delays is None else self._given(len(of_clock))
        return _Rotation(delays, np.unique(delays).tolist())

    def _given(self, clients: int) -> np.ndarray:
        return by_client(self.delays or {}, clients, 0, "the schedule's delays")
