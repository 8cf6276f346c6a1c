"""The server's side of a step of whose updates it learns only the sum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from fedweave.core.aggregation import Released
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Delivery, Report, Task
from fedweave.core.parts import Screen
from fedweave.core.schedule import Schedule
from fedweave.methods.schedules.private import Balanced, Sampled
from fedweave.privacy.entropy import Stream
from fedweave.privacy.quantile import Cut
from fedweave.privacy.tree import Tree
from fedweave.runtimes.private.arrangement import LOSSES, UPDATES, Arrangement


class Contributors(Protocol):
    """The clients, and whatever adds up their vectors. A total is `None` where a secure sum cannot be opened."""

    @property
    def scale(self) -> int:
        """Of the secure sum of updates."""

    def histogram(self, tasks: Sequence[Task]) -> np.ndarray | None:
        """The total for their losses."""

    def contribute(self, tasks: Sequence[Task], cut: Cut | None) -> list[Report]:
        """The reports are as `Arrangement.told` leaves them."""

    def total(self, tasks: Sequence[Task]) -> np.ndarray | None:
        """Of the updates of these, which have contributed."""

    def outcomes(self) -> dict[int, str | None]:
        """Since the last call, for the run's tally: by task, why it failed or `None`. One that rested is left out."""


class Hiding:
    def __init__(self, arrangement: Arrangement, contributors: Contributors, seed: int) -> None:
        self._arrangement, self.contributors, self.least = arrangement, contributors, arrangement.least
        self._seed, given = seed if arrangement.privacy.reproducible else None, arrangement.job.pipeline
        stages = tuple(each for each in given.stages if not isinstance(each, Screen))
        self.pipeline = replace(given, schedule=self._own(given.schedule), stages=stages)
        """As the server has it, which hears no losses."""

    def train(self, tasks: Sequence[Task]) -> Delivery:
        return Delivery(self.contributors.contribute(tasks, self._cut(tasks)), torch.empty(0))

    def release(self, tasks: Sequence[Task], model: Snapshot, version: int, tree: Tree | None) -> Released | None:
        arrangement, size = self._arrangement, len(model.weights)
        if (total := self.contributors.total(tasks)) is None:
            return None
        divisor, buffers = arrangement.divisor, model.buffers
        if arrangement.appendix:
            shares, buffers = arrangement.appendix.decode(total[size:], self.contributors.scale, buffers)
            divisor = shares if arrangement.by_size and shares else divisor
        elif (noise := self._central_noise(UPDATES, version)) is not None:
            total = total + (tree.step(noise) if tree and arrangement.privacy.noise == "tree" else noise)
        return Released(torch.from_numpy(total[:size] / divisor).to(model.weights), buffers)

    def _cut(self, tasks: Sequence[Task]) -> Cut | None:
        if not (histogram := self._arrangement.histogram) or (total := self.contributors.histogram(tasks)) is None:
            return None
        noise = self._central_noise(LOSSES, tasks[0].version)
        return histogram.cut(total if noise is None else total + noise, self._arrangement.divisor)

    def _central_noise(self, purpose: str, version: int) -> np.ndarray | None:
        arrangement = self._arrangement
        if arrangement.privacy.kind_of_noise in (None, "distributed"):
            return None
        stream = Stream.fresh(self._seed, "central", purpose, version)
        return stream.normal(arrangement.lengths[purpose], arrangement.deviation(purpose))

    def _own(self, schedule: Schedule) -> Schedule:
        arrangement = self._arrangement
        if arrangement.plan and arrangement.plan.rate:
            return Sampled(**dict(schedule), rate=arrangement.plan.rate, seed=self._seed)
        if arrangement.privacy.secure and not schedule.synchronous:
            return Balanced(**dict(schedule), limit=arrangement.most, weigh=arrangement.weight)
        return schedule
