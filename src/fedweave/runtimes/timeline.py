"""Trips in flight, in virtual time."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedweave.core.errors import TrainingError
from fedweave.core.messages import Task
from fedweave.core.randomness import generator
from fedweave.core.stored import storable
from fedweave.runtimes.clock import Clock

_BLOCK = 1024  # trips whose draws are made together


@storable
@dataclass
class Trips:
    now: float = 0.0
    ends: list[tuple[float, int, bool]] = field(default_factory=list)
    """A heap of when each ends, its number, and whether it brings an update."""
    held: dict[int, list[tuple[int, bool]]] = field(default_factory=dict)
    """By the version until which the schedule holds them back."""

    def restart(self, now: float) -> None:
        self.now, self.ends, self.held = max(self.now, now), [], {}


class Timeline:
    """Trips end in order of time, then of number. Nothing sleeps."""

    def __init__(self, clock: Clock, slowness: np.ndarray, seed: int, trips: Trips) -> None:
        self._trips = trips
        self._clock, self._slowness, self._seed = clock, slowness, seed
        self._timeout = clock.timeout or math.inf
        self._block = -1
        self._draws: list[tuple[float, bool]] = []

    def __bool__(self) -> bool:
        return bool(self._trips.ends)

    def start(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            duration, drops = self._draw(task)
            if drops and self._clock.timeout:
                duration = math.inf
            returns = not drops and duration <= self._timeout
            if task.delay:
                self._trips.held.setdefault(task.version + task.delay, []).append((task.number, returns))
            else:
                heapq.heappush(self._trips.ends, (self._trips.now + min(duration, self._timeout), task.number, returns))

    def advance(self) -> tuple[int, bool]:
        """The next trip to end, and whether it brings an update."""
        self._trips.now, number, returns = heapq.heappop(self._trips.ends)
        return number, returns

    def after_step(self, version: int, in_flight: dict[int, Task]) -> None:
        """Forget cancelled trips, and end those that were held back until this version."""
        if not in_flight:
            self._trips.ends = []
        for number, returns in self._trips.held.pop(version, ()):
            if number in in_flight:
                heapq.heappush(self._trips.ends, (self._trips.now, number, returns))

    def _draw(self, task: Task) -> tuple[float, bool]:
        clock, (block, place) = self._clock, divmod(task.number, _BLOCK)
        if block != self._block:
            drops = generator(self._seed, "dropouts", block).random(_BLOCK) < clock.dropout
            durations = clock.draw(_BLOCK, generator(self._seed, "durations", block))
            self._block, self._draws = block, list(zip(durations.tolist(), drops.tolist(), strict=True))
        duration, dropped = self._draws[place]
        if callable(clock.durations):
            duration = float(clock.durations(task.client, generator(task.seed, "duration")))
            if not 0 <= duration < math.inf:
                raise TrainingError(f"the clock's function gave client {task.client} a duration of {duration}")
        return duration * clock.scale * self._slowness.item(task.client), dropped
