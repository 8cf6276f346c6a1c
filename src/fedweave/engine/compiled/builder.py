"""What layers are lowered with: buffers in a worker's arena, and the instructions of one step.

Backward, buffers carry *steps*: gradients already multiplied by minus the rate. Every backward kernel
therefore just adds, and the last addition is the SGD update itself.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedweave.engine.compiled.assembly import (
    Argument,
    Instruction,
    Operand,
    Region,
    constant,
    instruction,
    per_row,
    table,
)
from fedweave.engine.kernels import vectors
from fedweave.engine.kernels.machine import Kernel, Register
from fedweave.engine.kernels.moves import move_kernel

_CACHE_LINE = 16  # in floats


class Unsupported(Exception):
    """The compiled path cannot run this model, for the reason given."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(eq=False)
class Buffer:
    """`size` values for each row of a pass."""

    values: Region
    size: int
    learns: bool
    """Whether a trainable parameter lies upstream."""
    step: Region | None = field(default=None, init=False)
    step_winners: Callable[["Winners"], bool] | None = field(default=None, init=False)
    """Set by a layer that can take a max pool's step as it is, without the zeros filled in, and says if it did."""

    @property
    def is_input(self) -> bool:
        return self.values.register is Register.INPUTS


class Winners(NamedTuple):
    """A max pool's step. Window `w` covers `pixels[edges[w]:edges[w + 1]]`, and `winners` chooses among these."""

    step: Region
    winners: Region
    channels: int
    edges: np.ndarray
    pixels: np.ndarray


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the model. Reshaping or permuting it changes only `index`."""

    buffer: Buffer
    index: np.ndarray
    """Has one row's shape, and holds each element's place in the buffer's row, or -1 for a zero."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape


def plain(buffer: Buffer, shape: tuple[int, ...]) -> Value:
    return Value(buffer, np.arange(buffer.size).reshape(shape))


def image(buffer: Buffer, channels: int, height: int, width: int) -> Value:
    """The value of shape (channels, height, width) that `buffer` stores channels last."""
    return Value(buffer, np.arange(buffer.size).reshape(height, width, channels).transpose(2, 0, 1))


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    values: Region
    step: Region | None
    """Where its step is added, or `None` if it is frozen."""


class Builder:
    """Collects the instructions of one step, for passes of at most `capacity` rows.

    `prepare` and `finish` run once per batch, before and after all its passes.
    """

    def __init__(self, capacity: int, training: bool) -> None:
        self.capacity, self.training = capacity, training
        self.prepare: list[Instruction] = []
        self.forward: list[Instruction] = []
        self.backward: list[Instruction] = []
        self.finish: list[Instruction] = []
        self.arena_size = 0
        self.row_size = 0
        self.masks: list[Value] = []
        """Dropout's masks, in the order of its calls."""
        self.uses: Counter[str] = Counter()
        self._section = self.forward
        self._undo: list[tuple[Buffer, Callable[[], None]]] = []
        self._spare_steps: dict[int, list[Region]] = defaultdict(list)
        self._in_order = constant(np.arange(capacity, dtype=np.int64))

    def run(self, kernel: Kernel, **arguments: Argument) -> None:
        self._section.append(instruction(kernel, **arguments))

    @contextmanager
    def writing(self, section: list[Instruction]) -> Iterator[None]:
        before, self._section = self._section, section
        yield
        self._section = before

    def scratch(self, size: int) -> Region:
        """A region of the arena that is all zeros until something writes to it."""
        region = Region(Register.ARENA, 4 * self.arena_size, size)
        self.arena_size += -(-size // _CACHE_LINE) * _CACHE_LINE
        return region

    def buffer(self, size: int, *sources: Buffer | Parameter | None) -> Buffer:
        """A buffer for what is computed from `sources`."""
        require(size, "it computes an empty tensor")
        self.row_size += size
        learns = any(source.learns if isinstance(source, Buffer) else source and source.step for source in sources)
        return Buffer(self.scratch(size * self.capacity), size, self.training and learns)

    def or_filled(self, parameter: Parameter | None, size: int, value: float = 0.0) -> Parameter:
        """`parameter`, or a frozen stand-in where the layer has none."""
        if parameter is None:
            return Parameter((size,), constant(np.full(size, value, np.float32)), None)
        require(parameter.values.size == size, "a layer's parameter is broadcast")
        return parameter

    def on_backward(self, out: Buffer) -> Callable[[Callable[[], None]], None]:
        """Decorates the function that passes `out`'s step upstream."""
        return lambda undo: self._undo.append((out, undo))

    def step(self, buffer: Buffer) -> Region:
        """The buffer's step, to add to. Steps that are done with are reused, since they are still in cache."""
        if buffer.step is None:
            spare = self._spare_steps[buffer.size]
            buffer.step = spare.pop() if spare else self.buffer(buffer.size).values
            self.run(vectors.clear, out=buffer.step, size=per_row(buffer.size))
        return buffer.step

    def write_backward(self) -> None:
        with self.writing(self.backward):
            for out, undo in reversed(self._undo):
                if out.step is not None:
                    if out.learns:
                        undo()
                    self._spare_steps[out.size].append(out.step)

    def arrange(self, source: Buffer, wanted: np.ndarray) -> Buffer:
        """A buffer whose row holds the source's values at the places `wanted`; the source itself if it does."""
        wanted = wanted.ravel()
        if not source.is_input and np.array_equal(wanted, np.arange(source.size)):
            return source
        out = self.buffer(len(wanted), source)
        places = np.flatnonzero(wanted >= 0)
        self._move(out.values, out.size, places, source.values, source.size, wanted[places], adds=False)

        @self.on_backward(out)
        def _() -> None:
            self._move(self.step(source), source.size, wanted[places], self.step(out), out.size, places, adds=True)

        return out

    def channels_last(self, x: Value, padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))) -> Buffer:
        require(len(x.shape) == 3, "a 2-D layer is given something other than a batch of images")
        return self.arrange(x.buffer, np.pad(x.index.transpose(1, 2, 0), (*padding, (0, 0)), constant_values=-1))

    def whole(self, x: Value) -> Value:
        """`x` in a buffer that holds it and nothing else, in any order, as elementwise kernels need."""
        if not x.buffer.is_input and np.array_equal(np.sort(x.index, axis=None), np.arange(x.buffer.size)):
            return x
        return plain(self.arrange(x.buffer, x.index), x.shape)

    def like(self, x: Value, model: Value) -> Buffer:
        """`x`, broadcast and stored in the same order as `model`, which is whole."""
        wanted = np.empty(model.buffer.size, np.int64)
        wanted[model.index] = x.index
        return self.arrange(x.buffer, wanted)

    def _move(
        self,
        out: Region,
        out_size: int,
        out_at: np.ndarray,
        source: Region,
        source_size: int,
        source_at: np.ndarray,
        adds: bool,
    ) -> None:
        if not len(out_at):  # all of it is padding
            return
        if out_at.max() >= out_size or source_at.max() >= source_size:
            raise IndexError("a move reaches outside its rows")
        breaks = np.flatnonzero((np.diff(out_at) != 1) | (np.diff(source_at) != 1)) + 1
        run = int(np.gcd.reduce([*breaks, len(out_at)]))
        self.run(
            move_kernel(adds),
            rows=per_row(),
            out=out,
            out_size=out_size,
            out_at=table(out_at[::run]),
            source=source,
            source_size=source_size,
            source_at=table(source_at[::run]),
            order=Operand(Register.ORDER) if source.register is Register.INPUTS else self._in_order,
            count=len(out_at) // run,
            run=run,
        )
