"""The five kinds of part in a method. Each is frozen settings; its state is passed in and returned."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fedweave.core.messages import Report, Task
from fedweave.core.settings import Part
from fedweave.core.updates import Updates
from fedweave.core.workspace import Workspace


class Need(Flag):
    """What a part must see beyond the weighted sum of the updates."""

    SUM_ONLY = 0
    ROWS = auto()
    """Single updates."""


@dataclass(frozen=True)
class Roster:
    """The server's position, as a schedule sees it."""

    version: int
    clients: np.ndarray
    """The clients that have data."""
    in_flight: Collection[Task]
    buffered: int
    """Usable updates that wait for the next step."""


class Schedule(Part):
    """Decides who trains, and when the server steps."""

    noun = "schedule"

    @abstractmethod
    def select(self, roster: Roster, random: np.random.Generator, state: Any) -> tuple[list[int], Any]:
        """The clients to start now."""

    @abstractmethod
    def ready(self, roster: Roster, state: Any) -> bool:
        """Whether the server should step."""

    def weight(self, size: int) -> float:
        """The weight of a client with `size` training rows."""
        return size


class LocalProgram(Part):
    """Trains one client."""

    noun = "local program"

    @abstractmethod
    def __call__(self, work: Workspace, state: Any) -> Any:
        """Change `work.weights`, and return the state for this client's next turn."""


class Stage(Part):
    """Corrects or reweighs updates before the rule."""

    noun = "stage"
    needs: ClassVar[Need] = Need.ROWS

    @abstractmethod
    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]: ...

    def row_factor(self, report: Report) -> float:
        """For a stage that needs no rows: what it will multiply this row's weight by, up to a common factor.

        It is asked as the row is summed, when the report holds the steps but not yet the loss.
        """
        return 1.0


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

    @cached_property
    def keeps_rows(self) -> bool:
        return Need.ROWS in self.rule.needs or any(Need.ROWS in stage.needs for stage in self.stages)

    def summing_weight(self, task: Task, report: Report) -> float:
        """What a row is multiplied by when only the sum is kept."""
        weight = task.weight
        for stage in self.stages:
            weight *= stage.row_factor(report)
        return weight
