"""The kinds of part in a method. Each is frozen settings; its state is passed in and returned."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from fedweave.core.flat import Snapshot
from fedweave.core.messages import Report, Task
from fedweave.core.randomness import generator
from fedweave.core.settings import Part
from fedweave.core.updates import Updates
from fedweave.core.workspace import Workspace


class Need(Flag):
    """What a part must see beyond the weighted sum of the updates."""

    SUM_ONLY = 0
    ROWS = auto()
    """Single updates."""
    REPLAY = auto()
    """A differentiable copy of the local training."""


@dataclass(slots=True)
class Roster:
    """The server's position, as a schedule sees it."""

    clients: np.ndarray
    """The clients that have data."""
    slowness: np.ndarray
    """For every client, how many times as long as a typical one it takes."""
    seed: int
    version: int
    dispatched: int
    """The number that the next task will get."""
    in_flight: Mapping[int, Task]
    buffered: Mapping[int, Task]
    """Tasks that have arrived and wait for a step, in order of arrival."""
    busy: Mapping[int, int]
    """For each client that has tasks in flight or buffered, how many."""

    def random(self) -> np.random.Generator:
        """A generator for choosing the next tasks."""
        return generator(self.seed, "schedule", self.dispatched)


class Schedule(Part):
    """Decides who trains, and when the server steps."""

    noun = "schedule"
    refills: ClassVar[bool] = False
    """Whether `select` is asked whenever a trip has ended, rather than once after each step."""
    abandons: ClassVar[bool] = False
    """Whether a step cancels the tasks that are still in flight."""

    def fitted(self, has_data: np.ndarray) -> Self:
        """These settings with their defaults worked out for a population. Raises if they do not fit it."""
        return self

    @abstractmethod
    def select(self, roster: Roster, state: Any) -> tuple[list[int], Any]:
        """The clients to start now."""

    @abstractmethod
    def ready(self, roster: Roster, state: Any) -> bool:
        """Whether the server should step."""

    def batch(self, roster: Roster, state: Any) -> list[Task]:
        """Once `ready`, the buffered tasks that the step takes."""
        return list(roster.buffered.values())

    def delay(self, client: int, state: Any) -> int:
        """The steps for which this client's update is held back, whatever the clock says."""
        return 0

    def admits(self, staleness: int) -> bool:
        return True

    def weight(self, size: int) -> float:
        """The weight of a client with `size` training rows."""
        return size

    def discount(self, staleness: int) -> float:
        """Multiplies a late row, unless a stage has dealt with its lateness."""
        return 1.0

    def discounted(self, updates: Updates, discounts: np.ndarray) -> Updates:
        return updates.discounted(discounts)

    def merge(self, updates: Updates, stepped: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The new global weights, given those that the server optimizer made of the current ones."""
        return stepped, state


class LocalProgram(Part):
    """Trains one client."""

    noun = "local program"

    @abstractmethod
    def __call__(self, work: Workspace, state: Any) -> Any:
        """Change `work.weights`, and return the state for this client's next turn."""


class Upload(Part):
    """What a client does to its update before anyone else sees it."""

    noun = "upload"

    @abstractmethod
    def __call__(self, work: Workspace) -> None:
        """Change `work.weights`, which the local program has trained."""

    def values_sent(self, size: int) -> int:
        """How many of an update's `size` values are sent. The others are zero."""
        return size


class Stage(Part):
    """Corrects or reweighs updates before the rule."""

    noun = "stage"
    needs: ClassVar[Need] = Need.ROWS
    replaces_discount: ClassVar[bool] = False
    """Whether it takes the place of the schedule's discount for staleness."""

    @abstractmethod
    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]: ...

    def row_factor(self, task: Task, report: Report) -> float:
        """For a stage that needs no rows: what it will multiply this row's weight by, up to a common factor.

        It is asked as the row is summed, when the report holds the steps but not yet the loss.
        """
        return 1.0

    def send(self, task: Task, state: Any) -> Snapshot:
        """The model that a new task starts from."""
        return task.start

    def after_step(self, before: Tensor, after: Tensor, state: Any) -> Any:
        """The state once the global weights have moved."""
        return state


class Rule(Part):
    """Turns updates into one direction."""

    noun = "rule"
    needs: ClassVar[Need] = Need.ROWS

    @property
    def server_lr(self) -> float:
        """The rate of the server's plain step, when the method names no server optimizer."""
        return 1.0

    @abstractmethod
    def direction(self, updates: Updates, state: Any) -> tuple[Tensor, Any]:
        """The direction before `updates.scale`. No row has weight zero."""

    def __call__(self, updates: Updates, state: Any = None) -> tuple[Tensor, Any]:
        direction, state = self.direction(updates.without_weightless(), state)
        return direction * updates.scale, state


class ServerOptimizer(Part):
    """Moves the model against a direction."""

    noun = "server optimizer"

    @abstractmethod
    def __call__(self, weights: Tensor, direction: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The new weights. `weights` itself stays as it is, since tasks may still refer to it."""


@dataclass(frozen=True)
class Pipeline:
    """A method's parts, with none left to defaults."""

    schedule: Schedule
    local: LocalProgram
    stages: tuple[Stage, ...]
    rule: Rule
    server: ServerOptimizer
    upload: Upload | None = None

    def needs(self, need: Need) -> bool:
        return need in self.rule.needs or any(need in stage.needs for stage in self.stages)

    @cached_property
    def keeps_rows(self) -> bool:
        return self.needs(Need.ROWS)

    def discount(self, staleness: int) -> float:
        if not staleness or any(stage.replaces_discount for stage in self.stages):
            return 1.0
        return self.schedule.discount(staleness)

    def summing_weight(self, task: Task, report: Report) -> float:
        """What a row is multiplied by when only the sum is kept."""
        weight = self.schedule.weight(report.rows) * self.discount(task.staleness)
        for stage in self.stages:
            weight *= stage.row_factor(task, report)
        return weight
