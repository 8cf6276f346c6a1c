"""The parts of a server step. Like all parts, each is frozen settings, whose state is passed in and returned."""

from abc import abstractmethod
from enum import Flag, auto
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fedweave.core.cores import use_cores
from fedweave.core.flat import Snapshot
from fedweave.core.local import LocalProgram
from fedweave.core.messages import Report, Task
from fedweave.core.schedule import Schedule
from fedweave.core.settings import Part
from fedweave.core.updates import Updates


class Need(Flag):
    """What a part must see beyond the weighted sum of the updates."""

    SUM_ONLY = 0
    ROWS = auto()
    """Single updates."""
    REPLAY = auto()
    """A differentiable copy of the local training."""
    LOSSES = auto()
    """Each client's loss at the weights that it starts from, in place of its loss while it trained."""


class Stage(Part):
    """Corrects or reweighs updates before the rule."""

    noun = "stage"
    needs: ClassVar[Need] = Need.ROWS
    replaces_discount: ClassVar[bool] = False
    """Whether it takes the place of the schedule's discount for staleness."""
    only_weighs: ClassVar[bool] = False
    """Whether all that it does is to weigh a step's clients against each other."""

    @property
    def held_out(self) -> float:
        """The share of each client's training rows that is set aside, to measure `Updates.validation` on."""
        return 0.0

    @abstractmethod
    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]: ...

    def check(self, schedule: Schedule, local: LocalProgram) -> None:
        """Raises a `ValueError` if it cannot work with these."""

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


class Screen(Stage):
    """A stage that reweighs a cohort by its losses alone.

    In a run it acts before training, and so before all other stages, and a client that it gives no weight rests.
    """

    needs = Need.LOSSES

    @abstractmethod
    def weigh(self, losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The new weights. One that is zero stays zero."""

    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]:
        return updates.replace(weights=self.weigh(updates.losses_for(self), updates.weights.numpy())), state


class Rule(Part):
    """Turns updates into one direction."""

    noun = "rule"
    reads_weights: ClassVar[bool] = True
    needs: ClassVar[Need] = Need.ROWS

    @property
    def server_lr(self) -> float:
        """The rate of the server's plain step, when the method names no server optimizer."""
        return 1.0

    @abstractmethod
    def direction(self, updates: Updates, state: Any) -> tuple[Tensor, Any]:
        """The direction before `updates.scale`. No row has weight zero."""

    def check(self, schedule: Schedule) -> None:
        """Raises a `ValueError` if it cannot work with this."""

    def __call__(self, updates: Updates, state: Any = None) -> tuple[Tensor, Any]:
        with use_cores():  # otherwise a solver's idle BLAS threads would slow the passes over the matrix
            direction, state = paired(self, self.direction(updates.without_weightless(), state), Tensor)
        if direction.shape != (updates.width,):
            raise ValueError(f"the rule must return {updates.width} values, not shape {tuple(direction.shape)}")
        return direction if updates.scale == 1 else direction * updates.scale, state


class ServerOptimizer(Part):
    """Moves the model against a direction."""

    noun = "server optimizer"

    @abstractmethod
    def __call__(self, weights: Tensor, direction: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The new weights. `weights` itself stays as it is, since tasks may still refer to it."""


def paired[Result](part: Part, returned: Any, kind: type[Result]) -> tuple[Result, Any]:
    """What a user's part returned, checked to be its result and its state."""
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[0], kind)):
        given = [type(each).__name__ for each in (returned if isinstance(returned, tuple) else [returned])]
        raise ValueError(f"{part.title} must return a pair ({kind.__name__}, state), not ({', '.join(given)})")
    return returned[0], returned[1]
