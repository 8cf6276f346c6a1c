"""Compiles kernels, and says how calls to them are written down.

A kernel is a C function whose arguments are all 64-bit words. An instruction is the kernel's address, the number of
its arguments, the most cores that may share it and, for each argument, `(register, factor, offset, most)`, which
stands for `min(registers[register] * factor + offset, most)`. A program is instructions followed by a zero. A frame is
one set of registers, of which the first points to the program to run.
"""

import hashlib
import struct
import threading
from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

from llvmlite import ir as llvm
from numba import cfunc, types
from numba.extending import intrinsic

from fedweave.core.jit import compile_cached
from fedweave.engine.kernels import ir
from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import inline

Floats = Annotated[Any, types.CPointer(types.float32)]
Doubles = Annotated[Any, types.CPointer(types.float64)]
Indices = Annotated[Any, types.CPointer(types.int32)]
Words = Annotated[Any, types.CPointer(types.int64)]
Real = Annotated[Any, types.int64]
"""The bits of a float64, which `real` turns into a number."""


class Register(IntEnum):
    PROGRAM = 0
    ARENA = 1
    WEIGHTS = 2
    INTO = 3
    INPUTS = 4
    LABELS = 5
    ORDER = 6
    ROWS = 7
    SEED = 8
    RESULT = 9
    SCALE = 10
    OTHER_SCALE = 11
    STATISTICS = 12
    SHARE = 13
    """Which part of the work is this core's, for `mine`. A kernel's parameter `share` gets it."""
    SPARE = 14
    """`SPARE_FLOATS` of this core's own. A kernel's parameter `spare` gets them."""


FRAME = struct.Struct("10q2dq")
"""The registers before `SHARE`."""
MOST_ARGUMENTS = 20
SPARE_FLOATS = 1 << 16

# Numba's cache notices a change in a function's own file, but not in the helpers that it calls.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_COMPILING = threading.Lock()


class Kernel:
    """A function that is compiled when first needed, and cached on disk between runs."""

    def __init__(self, function: Callable[..., None]) -> None:
        assert isinstance(function, FunctionType) and function.__code__.co_argcount <= MOST_ARGUMENTS
        self._function = function
        self.parameters = [name for name in function.__annotations__ if name != "return"]
        # Variants get cache files of their own, so that two processes never race for one file's slots.
        closed_over = [
            getattr(cell.cell_contents, "__name__", cell.cell_contents) for cell in function.__closure__ or ()
        ]
        variant = "_".join(map(str, [function.__name__, *closed_over, ir.LANES, _SOURCES.hexdigest()[:8]]))
        function.__qualname__ = variant

    @cached_property
    def compiled(self) -> Any:
        notes = (self._function.__annotations__[name] for name in self.parameters)
        signature = types.void(*(types.int64 if note is int else note.__metadata__[0] for note in notes))
        with _COMPILING:
            return compile_cached(self._function, cfunc, signature, error_model="numpy", _nrt=False)


@intrinsic
def real(_: Any, bits: Any) -> Any:
    return types.float64(types.int64), lambda _, builder, __, given: builder.bitcast(given[0], llvm.DoubleType())


@inline
def mine(share: int, count: int, unit: int) -> tuple[int, int]:
    """This core's span of `count` items, in whole units. Each result is one core's, so sharing never changes it."""
    if not share:
        return 0, count
    part, parts, units = share >> 16, share & 0xFFFF, (count + unit - 1) // unit
    return units * part // parts * unit, min(units * (part + 1) // parts * unit, count)


@inline
def my_rows(share: int, rows: int) -> range:
    first, last = mine(share, rows, 1)
    return range(first, last)


@inline
def my_vectors(share: int, size: int) -> range:
    """Where each starts."""
    first, last = mine(share, size, LANES)
    return range(first, last, LANES)
