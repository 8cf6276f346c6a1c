"""Instructions for the kernel machine, and the regions of memory that they may touch."""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from fedweave.engine.kernels.ir import CACHE_LINE
from fedweave.engine.kernels.machine import Kernel, Register

_OWN = {"share": Register.SHARE, "spare": Register.SPARE}
_SHARED_VALUES = 1 << 15  # with fewer for each core, handing them over costs more than it gains
_MOST_CORES = 64


class Operand(NamedTuple):
    """Stands for `registers[register] * factor + offset`, or for `most` if that is less."""

    register: Register
    factor: int = 1
    offset: int = 0
    most: int = 2**63 - 1


def per_row(count: int = 1) -> Operand:
    """`count` times the number of rows in the pass."""
    return Operand(Register.ROWS, count)


@dataclass(frozen=True)
class Region:
    """`size` four-byte values, from `start` bytes past a register's address, or at that address if there is none."""

    register: Register | None
    start: int
    size: int
    owner: Any = field(default=None, compare=False)
    """Keeps memory at a fixed address alive."""

    def part(self, first: int, size: int | None = None) -> Region:
        size = self.size - first if size is None else size
        if not 0 <= first <= first + size <= self.size:
            raise IndexError(f"values {first} to {first + size} lie outside a region of {self.size}")
        return replace(self, start=self.start + 4 * first, size=size)


def constant(values: np.ndarray) -> Region:
    """A region that holds `values`, which no kernel writes to."""
    values = np.ascontiguousarray(values)
    return Region(None, values.ctypes.data, values.size, values)


def aligned_zeros(size: int) -> np.ndarray:
    """Floats from the start of a cache line. Pages that nothing touches take no memory."""
    memory = np.zeros(size + CACHE_LINE, np.float32)
    return memory[-memory.ctypes.data // 4 % CACHE_LINE :][:size]


def filled(size: int, value: float = 0.0) -> Region:
    return constant(np.full(size, value, np.float32))


def table(indices: np.ndarray, least: int = 0) -> Region:
    """A constant of offsets."""
    if indices.min() < least or indices.max() > np.iinfo(np.int32).max:
        raise IndexError(f"offsets from {indices.min()} to {indices.max()} do not fit a table")
    return constant(indices.astype(np.int32))


Argument = Region | Operand | int | float


class Instruction(NamedTuple):
    kernel: Kernel
    arguments: dict[str, Argument]


Outside = Callable[[Sequence[Any]], None]
"""An instruction that Python carries out, given the registers."""


def instruction(kernel: Kernel, **arguments: Argument) -> Instruction:
    arguments |= {name: Operand(register) for name, register in _OWN.items() if name in kernel.parameters}
    if arguments.keys() != set(kernel.parameters):
        raise TypeError(f"the kernel takes {kernel.parameters}, not {list(arguments)}")
    return Instruction(kernel, arguments)


class Program:
    """Instructions as the words that the machine reads."""

    def __init__(self, instructions: Iterable[Instruction | Outside]) -> None:
        self.instructions = list(instructions)
        self.parts: list[int | Outside] = []
        """The address of each unbroken run of kernels, and what Python does between them."""
        self._words: list[np.ndarray] = []
        for inside, group in groupby(self.instructions, lambda each: isinstance(each, Instruction)):
            run: list[Any] = list(group)
            if inside:
                self._words.append(np.array([*(word for each in run for word in _words(each)), 0], np.int64))
            self.parts += [self._words[-1].ctypes.data] if inside else run


def _words(call: Instruction) -> list[int]:
    kernel, arguments = call
    touched = sum(each.size for each in arguments.values() if isinstance(each, Region))
    cores = min(touched // _SHARED_VALUES, _MOST_CORES) if "share" in arguments else 1
    operands = (word for name in kernel.parameters for word in _operand(arguments[name]))
    return [kernel.compiled.address, len(arguments), cores, *operands]


def _operand(argument: Argument) -> Operand:
    if isinstance(argument, Operand):
        return argument
    if isinstance(argument, Region):
        if argument.register is not None:
            return Operand(argument.register, 1, argument.start)
        argument = argument.start
    if isinstance(argument, float):
        [argument] = struct.unpack("q", struct.pack("d", argument))
    return Operand(Register.PROGRAM, 0, int(argument))
