"""What a local program works with: a few operations on flat vectors, which every engine path provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NewType

import numpy as np
from torch import Tensor, nn

from fedweave.core.flat import FlatView

Vector = NewType("Vector", int)
"""A handle to one value per trainable parameter. It is not a tensor, because operations may be deferred."""


class Batch(NamedTuple):
    """Rows `first` to `first + size` of the client's shuffled epoch number `epoch`."""

    epoch: int
    first: int
    size: int


def cut_into_batches(epoch: int, rows: int, size: int | None) -> list[Batch]:
    """A size of `None` takes all rows at once."""
    if size is not None and size < 1:
        raise ValueError(f"the batch size must be at least 1, not {size}")
    size = size or rows
    return [Batch(epoch, first, min(size, rows - first)) for first in range(0, rows, size)]


class Workspace(ABC):
    """One client's turn. The program leaves its result in `weights`."""

    start = Vector(0)
    """The weights that the client received. Read-only."""
    weights = Vector(1)
    """The weights being trained, at first equal to `start`."""
    client: int
    size: int
    """The client's training rows."""
    version: int
    """The server's steps before this turn."""
    steps: int
    """The batches that `batches` has yielded."""
    effective_steps: float | None
    """A program sets this where its steps do not each count as one of plain SGD."""
    view: FlatView
    """Where each parameter lies in a vector."""
    loss_function: Callable[[Any, Tensor], Tensor]
    """The run's."""
    reaches_all = False
    """Whether every gradient is known to depend on every parameter."""
    brief: Tensor | None
    """What the program's `brief` sent to this client. Read-only."""
    extra: Tensor | None
    """A program sets this to upload more than its update, for its `gather`."""

    @abstractmethod
    def batches(self, size: int | None, epochs: int = 1) -> Iterator[Batch]:
        """The client's rows, shuffled anew for each epoch. A size of `None` takes all rows at once."""

    def batch_of(self, rows: np.ndarray) -> Batch:
        """These of the client's rows, as one step's batch."""
        raise NotImplementedError

    def module(self) -> AbstractContextManager[nn.Module]:
        """The model, in training mode, whose parameters are `weights`. It needs the program's `runs_model`."""
        raise ValueError("a local program that uses work.module must set runs_model = True")

    @abstractmethod
    def zeros(self) -> Vector:
        """A new vector, valid until the turn ends. Make it once, outside the loop."""

    @abstractmethod
    def clear(self, vector: Vector) -> None:
        """Set it to zero."""

    @abstractmethod
    def descend(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        """Subtract `lr` times the loss's gradient at `weights` from `into`, which may be `weights` itself."""

    @abstractmethod
    def blend(self, into: Vector, a: float, x: Vector, b: float = 0.0, y: Vector | None = None) -> None:
        """Set `into` to `a * x + b * y`."""

    @abstractmethod
    def add_reached(self, into: Vector, a: float, x: Vector) -> None:
        """Add `a * x` to `into`, but only for the parameters that the last gradient reached."""

    @abstractmethod
    def length(self, vector: Vector) -> float:
        """Its L2 norm."""

    @abstractmethod
    def load(self, values: Tensor, into: Vector) -> None:
        """Copy a flat tensor, such as one from the client's state, into a vector."""

    @abstractmethod
    def save(self, vector: Vector) -> Tensor:
        """A copy that outlasts the turn. If it is not finite, the turn has diverged, and its state is dropped."""

    @abstractmethod
    def buffers(self) -> dict[str, Tensor]:
        """The float buffers that training changes, such as BatchNorm's statistics, to read or write."""

    def save_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.buffers().items()}

    def load_buffers(self, saved: Mapping[str, Tensor]) -> None:
        """Set those that are in `saved`."""
        live = self.buffers()
        for name, values in saved.items():
            live[name].copy_(values)

    @abstractmethod
    def aside(self) -> AbstractContextManager[None]:
        """Work in this context counts toward neither the client's loss nor its steps, and leaves the buffers be."""

    @abstractmethod
    def take(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The batch's inputs and targets."""

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return self.loss_function(output, target)

    @abstractmethod
    def reached(self) -> list[bool]:
        """For each of `parameters`, whether the last gradient depended on it."""

    @abstractmethod
    def total_loss(self) -> float:
        """The sum, over this turn's calls of `descend`, of the batch's mean loss times its size."""

    @abstractmethod
    def tensor(self, vector: Vector) -> Tensor:
        """The vector's memory, to read or write until the turn ends. Operations are no longer deferred after this."""

    @abstractmethod
    def parameters(self, vector: Vector) -> list[Tensor]:
        """`tensor(vector)` as views in the shapes of the model's trainable parameters."""

    @abstractmethod
    def random(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the run's seed, this turn and `purpose`."""
