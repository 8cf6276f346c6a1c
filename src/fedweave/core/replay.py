"""Local training as a differentiable function of the data, for stages that reason about what a client did."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedweave.core.cores import Cores
from fedweave.core.flat import Snapshot
from fedweave.core.stored import storable


@storable
@dataclass(frozen=True, repr=False)  # the values approximate private data, so they stay out of logs
class Synthetic:
    """Made-up rows, in the form in which they are optimised. `Replay.decode` gives the model's form."""

    x: Tensor
    y: Tensor


class Turn(NamedTuple):
    """What a client's training depends on, beside its data."""

    start: Snapshot
    version: int
    rows: int


class Replayer(ABC):
    """Some turns, ready to be trained again and again on other data. It belongs to one thread."""

    @abstractmethod
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """An update per turn, from one synthetic set per turn. It is differentiable if they require gradients."""


class Replay(ABC):
    together: int
    """How many turns are best replayed as one batch."""
    drifts: bool
    """Whether clients' data changes during the run."""
    sparse: bool
    """Whether clients send only some of an update's values, so that a zero says nothing."""

    @abstractmethod
    def session(self, seed: int) -> AbstractContextManager[Cores]:
        """Replay only inside this, and only on the cores that it gives."""

    @abstractmethod
    def noise(self, rows: int, random: np.random.Generator) -> Synthetic:
        """A set to start from."""

    @abstractmethod
    def confine(self, x: Tensor, y: Tensor) -> None:
        """Move synthetic values back into the range that real ones have."""

    @abstractmethod
    def decode(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and targets, where class labels are probabilities."""

    @abstractmethod
    def prepare(self, turns: Sequence[Turn], gradients: int, lane: int = 0) -> Replayer:
        """Each step of a turn takes the whole synthetic set, and its steps share at most `gradients` gradients."""
