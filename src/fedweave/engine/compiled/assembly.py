"""Instructions for the kernel machine, and the regions of memory that they may touch."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fedweave.engine.kernels.machine import Kernel, Register


class Operand(NamedTuple):
    """Stands for `registers[register] * factor + offset`."""

    register: Register
    factor: int = 1
    offset: int = 0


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

    def part(self, first: int, size: int | None = None) -> "Region":
        size = self.size - first if size is None else size
        if not 0 <= first <= first + size <= self.size:
            raise IndexError(f"values {first} to {first + size} lie outside a region of {self.size}")
        return replace(self, start=self.start + 4 * first, size=size)


def constant(values: np.ndarray) -> Region:
    """A region that holds `values`, which no kernel writes to."""
    values = np.ascontiguousarray(values)
    return Region(None, values.ctypes.data, values.size, values)


def table(indices: np.ndarray) -> Region:
    """A constant of offsets."""
    if indices.min() < 0 or indices.max() > np.iinfo(np.int32).max:
        raise IndexError(f"offsets from {indices.min()} to {indices.max()} do not fit a table")
    return constant(indices.astype(np.int32))


Argument = Region | Operand | int | float


class Instruction(NamedTuple):
    kernel: Kernel
    arguments: dict[str, Argument]


def instruction(kernel: Kernel, **arguments: Argument) -> Instruction:
    if arguments.keys() != set(kernel.parameters):
        raise TypeError(f"the kernel takes {kernel.parameters}, not {list(arguments)}")
    return Instruction(kernel, arguments)


class Program:
    """Instructions as the words that the machine reads."""

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        self.instructions = list(instructions)
        words: list[int] = []
        for kernel, arguments in self.instructions:
            words += [kernel.compiled.address, len(arguments)]
            for name in kernel.parameters:
                words += _operand(arguments[name])
        self._words = np.array([*words, 0], np.int64)
        self.address = self._words.ctypes.data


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
