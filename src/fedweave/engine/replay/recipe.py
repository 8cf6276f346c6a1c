"""What a local program does, as sums of its starting weights and its gradients."""

import math
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from fedweave.core.local import LocalProgram
from fedweave.core.randomness import generator
from fedweave.core.workspace import Batch, Vector, Workspace, cut_into_batches


class Recipe(NamedTuple):
    """Coefficients of the starting weights, then of each gradient in turn."""

    points: np.ndarray
    """Where each gradient is taken."""
    update: np.ndarray


def recipe_of(program: LocalProgram, version: int, rows: int, gradients: int) -> Recipe:
    """Runs of steps share a gradient, so that there are at most `gradients`.

    Momentum, weight decay and the like still act on every step, at no cost, since they only change coefficients.
    """
    steps = _Symbolic(version, rows, gradients=0, calls=0).run(program).calls_made
    work = _Symbolic(version, rows, min(gradients, steps) or 1, steps).run(program)
    return Recipe(
        np.stack(work.points or [work.vectors[work.start]]), work.vectors[work.start] - work.vectors[work.weights]
    )


class _Symbolic(Workspace):
    """Its vectors are coefficients, so it refuses a program that looks at values."""

    def __init__(self, version: int, rows: int, gradients: int, calls: int) -> None:
        self.client, self.version, self.steps, self.effective_steps = 0, version, 0, None
        self.vectors = [np.eye(1, 1 + gradients)[0] for _ in (self.start, self.weights)]
        self.points: list[np.ndarray] = []
        self.calls_made = 0
        self.size, self._gradients, self._calls = rows, gradients, calls

    def run(self, program: LocalProgram) -> _Symbolic:
        self._program = type(program).__name__
        program(self, None)
        return self

    def batches(self, size: int | None, epochs: int = 1) -> Iterator[Batch]:
        for epoch in range(epochs):
            for batch in cut_into_batches(epoch, self.size, size):
                self.steps += 1
                yield batch

    def zeros(self) -> Vector:
        self.vectors.append(np.zeros(1 + self._gradients))
        return Vector(len(self.vectors) - 1)

    def clear(self, vector: Vector) -> None:
        self.blend(vector, 0.0, vector)

    def descend(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        self.calls_made += 1
        if self._gradients:
            if math.floor((self.calls_made - 1) * self._gradients / self._calls) == len(self.points):
                self.points.append(self.vectors[weights].copy())
            self.vectors[into][len(self.points)] -= lr

    def blend(self, into: Vector, a: float, x: Vector, b: float = 0.0, y: Vector | None = None) -> None:
        self.vectors[into] = a * self.vectors[x] + (0 if y is None else b * self.vectors[y])

    def add_reached(self, into: Vector, a: float, x: Vector) -> None:
        self.blend(into, 1.0, into, a, x)

    def random(self, purpose: str) -> np.random.Generator:
        return generator(0, purpose)

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError(
            f"{self._program} reads the values of weights, gradients or losses, so its steps cannot be unrolled; "
            "use LocalSgd, which has momentum, weight decay and a proximal term"
        )

    reached = total_loss = tensor = parameters = length = load = save = _refuse  # type: ignore[assignment]
    buffers = aside = take = loss_function = batch_of = _refuse  # type: ignore[assignment]
