"""The kinds of part in a method. Each is frozen settings; its state is passed in and returned."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from statistics import median_low
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from fedweave.core.cores import use_cores
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Report, Task
from fedweave.core.randomness import generator
from fedweave.core.settings import Part
from fedweave.core.updates import Updates
from fedweave.core.workspace import Workspace

_WILD = 1e3


class Need(Flag):
    """What a part must see beyond the weighted sum of the updates."""

    SUM_ONLY = 0
    ROWS = auto()
    """Single updates."""
    REPLAY = auto()
    """A differentiable copy of the local training."""
    LOSSES = auto()
    """Each client's loss at the weights that it starts from, in place of its loss while it trained."""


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
    synchronous: ClassVar[bool] = False
    """Whether all of a step's clients start together, from the current model."""

    @property
    def most_updates(self) -> int | None:
        """The most that one step takes, where the settings say."""
        return None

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
    """Trains one client. All but `__call__` is optional."""

    noun = "local program"
    reads_values: ClassVar[bool] = False
    """Whether its steps depend on the values in its vectors, so that they cannot be unrolled."""

    @abstractmethod
    def __call__(self, work: Workspace, state: Any) -> Any:
        """Change `work.weights`, and return the state for this client's next turn."""

    def defines(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(LocalProgram, hook)

    def check(self, schedule: Schedule, upload: "Upload | None") -> None:
        """Raises a `ValueError` if it cannot work with these."""

    def rate_at(self, version: int) -> float | None:
        """Its learning rate after this many server steps, if it has one."""
        return None

    def fitted(self, model: nn.Module, x: Tensor, y: Tensor) -> Self:
        """These settings with their defaults worked out for a copy of the model and a batch. Raises for a misfit."""
        return self

    def prepare(self, model: nn.Module, x: Tensor) -> nn.Module:
        """The model to train in place of the user's, of which `model` is a copy that it may change."""
        return model

    def objective(self, work: Workspace, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """What `work.descend` differentiates. Defining it takes the general engine path."""
        return work.loss(model(x), y)

    def answer(self, work: Workspace, model: nn.Module) -> Tensor | None:
        """What the client tells `gather` before anyone trains. It needs a synchronous schedule."""
        return None

    def gather(self, shared: "Shared", state: Any) -> Any:
        """On the server: its next state, given the clients' answers or, at a step, their `work.extra`."""
        return state

    def brief(self, task: Task, state: Any) -> Tensor | None:
        """On the server: what the client finds in `work.brief`."""
        return None

    def personal(self, model: Snapshot, state: Any) -> Snapshot:
        """The model that a client with this state uses, and is scored on."""
        return model


@dataclass(frozen=True)
class Shared:
    """What some clients' local programs have uploaded, beside their updates."""

    values: Mapping[int, Tensor]
    """By client, in order."""
    rows: Mapping[int, int]
    population: int

    def without_wild(self) -> dict[int, Tensor]:
        """The values, but none that dwarfs the usual one. Its client is about to diverge, and would take all along."""
        lengths = {client: float(each.double().norm()) for client, each in self.values.items()}
        limit = _WILD * max(median_low(lengths.values()), 1.0)
        return {client: each for client, each in self.values.items() if lengths[client] <= limit}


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
            direction, state = self.direction(updates.without_weightless(), state)
        if not isinstance(direction, Tensor) or direction.shape != (updates.width,):
            found = f"shape {tuple(direction.shape)}" if isinstance(direction, Tensor) else type(direction).__name__
            raise ValueError(f"the rule must return {updates.width} values as a tensor, not {found}")
        return direction if updates.scale == 1 else direction * updates.scale, state


class ServerOptimizer(Part):
    """Moves the model against a direction."""

    noun = "server optimizer"

    @abstractmethod
    def __call__(self, weights: Tensor, direction: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The new weights. `weights` itself stays as it is, since tasks may still refer to it."""
