"""What the built-in models have in common."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from torch import nn

from fedweave.core.randomness import borrowed_globals, derive
from fedweave.core.settings import Part


class Problem(NamedTuple):
    """What a model must fit."""

    shape: tuple[int, ...]
    classes: int
    vocabulary: int | None = None


class Architecture(Part):
    """A built-in classifier, sized to the data when it is built."""

    noun, is_open = "model", False
    reads_sequences: ClassVar[bool] = False

    def build(self, problem: Problem, seed: int) -> nn.Module:
        if problem.vocabulary and not self.reads_sequences:
            raise ValueError(f"model {self.kind} cannot take token ids; use lstm")
        with borrowed_globals(derive(seed, "model")):
            try:
                return self._build(problem)
            except RuntimeError as error:  # torch's allocator raises nothing more specific
                raise ValueError(f"model {self.kind} cannot be built at this size: {error}") from error

    @abstractmethod
    def _build(self, problem: Problem) -> nn.Module: ...

    def _image(self, problem: Problem) -> tuple[int, int, int]:
        if len(problem.shape) != 3:
            raise ValueError(f"model {self.kind} needs images, but the rows have shape {problem.shape}; try mlp")
        channels, height, width = problem.shape
        return channels, height, width
