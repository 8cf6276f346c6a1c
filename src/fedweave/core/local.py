"""The parts that run on a client."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from fedweave.core.batches import forward
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Task
from fedweave.core.schedule import Schedule
from fedweave.core.settings import Part
from fedweave.core.workspace import Workspace

_WILD = 1e3


class LocalProgram(Part):
    """Trains one client. All but `__call__` is optional."""

    noun = "local program"
    reads_values: ClassVar[bool] = False
    """Whether its steps depend on the values in its vectors, so that they cannot be unrolled."""
    runs_model: ClassVar[bool] = False
    """Whether it uses `work.module`, which takes the general engine path."""
    protects_records: ClassVar[bool] = False
    vectors_per_client: ClassVar[int] = 0
    """How many copies of the model's weights a client's state holds, for the check of memory."""

    @abstractmethod
    def __call__(self, work: Workspace, state: Any) -> Any:
        """Change `work.weights`, and return the state for this client's next turn."""

    def defines(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(LocalProgram, hook)

    def check(self, schedule: Schedule, upload: Upload | None) -> None:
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
        return work.loss(forward(model, x), y)

    def answer(self, work: Workspace, model: nn.Module) -> Tensor | None:
        """What the client tells `gather` before anyone trains. It needs a synchronous schedule."""
        return None

    def reported_loss(self, work: Workspace) -> float:
        """What parts that ask for a client's loss get in place of the exact one. Define it only with `runs_model`."""
        raise NotImplementedError

    def gather(self, shared: Shared, state: Any) -> Any:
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
