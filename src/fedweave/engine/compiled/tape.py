"""One core's queue of kernel programs."""

import math

import numpy as np

from fedweave.engine.compiled.assembly import Program, Region, aligned_zeros
from fedweave.engine.compiled.plan import Plan
from fedweave.engine.kernels.machine import FRAME
from fedweave.engine.kernels.runner import Runner

_LONGEST = 64  # frames; Ctrl-C is noticed only between runs


class Tape:
    """Queues frames, so that a client's whole turn takes one release of the GIL.

    Frames hold bare addresses: the caller keeps that memory alive until `flush`. The tape keeps the programs, since
    two threads that race to fill a cache get one each, and the cache holds only one.
    """

    def __init__(self, runner: Runner | None = None) -> None:
        self.eager = False
        self._frames: list[bytes] = []
        self._programs: list[Program] = []
        self.statistics = 0
        """The address of BatchNorm's, for the frames to come."""
        self._runner = runner or Runner()

    def add(
        self,
        program: Program,
        arena: int = 0,
        weights: int = 0,
        into: int = 0,
        inputs: int = 0,
        labels: int = 0,
        order: int = 0,
        rows: int = 0,
        seed: int = 0,
        result: int = 0,
        scale: float = 0.0,
        other_scale: float = 0.0,
    ) -> None:
        frame = arena, weights, into, inputs, labels, order, rows, seed, result, scale, other_scale, self.statistics
        for part in program.parts:
            if type(part) is int:
                self._programs.append(program)
                self._frames.append(FRAME.pack(part, *frame))
            else:
                self.flush()
                part((0, *frame))  # type: ignore[operator]
        if self.eager or len(self._frames) >= _LONGEST:
            self.flush()

    def flush(self) -> None:
        if self._frames:
            frames, self._frames = self._frames, []
            self._runner.run(b"".join(frames), len(frames))
            self._programs = []

    def discard(self) -> None:
        self._frames, self._programs = [], []


class Arena:
    """One core's memory for a plan's activations."""

    def __init__(self, plan: Plan) -> None:
        self._memory = aligned_zeros(plan.arena_size)
        self.address = self._memory.ctypes.data

    def rows(self, region: Region, count: int, index: np.ndarray | tuple[int, ...]) -> np.ndarray:
        """The first `count` rows of a buffer: a view of the given shape, or a copy through a value's index."""
        shape = index if isinstance(index, tuple) else (index.size,)
        rows = self._memory[region.start // 4 :][: count * math.prod(shape)].reshape(count, *shape)
        return rows if isinstance(index, tuple) else rows[:, index]


class Arenas(dict[Plan, Arena]):
    """Each is made when first needed."""

    def __missing__(self, plan: Plan) -> Arena:
        return self.setdefault(plan, Arena(plan))
