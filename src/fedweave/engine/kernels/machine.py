"""Compiles kernels, and runs lists of calls to them without the GIL.

A kernel is a C function whose arguments are all 64-bit words. An instruction is the kernel's address,
the number of its arguments and, for each, `(register, factor, offset)`, which stands for
`registers[register] * factor + offset`. A program is instructions followed by a zero. A frame is one
set of registers, of which the first points to the program to run.
"""

import ctypes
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
from numba.core import cgutils
from numba.extending import intrinsic

from fedweave.core.jit import compile_cached
from fedweave.engine.kernels import ir
from fedweave.engine.kernels.ir import Builder, Value
from fedweave.engine.kernels.lanes import shift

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


FRAME = struct.Struct("10q2d")
_FRAME_WORDS = len(Register)
_MOST_ARGUMENTS = 16
_FLUSH_DENORMALS = 0x8040

# Numba's cache notices a change in a function's own file, but not in the helpers that it calls.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_COMPILING = threading.Lock()


class Kernel:
    """A function that is compiled when first needed, and cached on disk between runs."""

    def __init__(self, function: Callable[..., None]) -> None:
        assert isinstance(function, FunctionType) and function.__code__.co_argcount <= _MOST_ARGUMENTS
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


@intrinsic
def _as_words(_: Any, address: Any) -> Any:
    signature = types.CPointer(types.int64)(types.int64)
    return signature, lambda _, builder, __, given: builder.inttoptr(given[0], ir.WORD.as_pointer())


@intrinsic
def _execute(_: Any, instruction: Any, registers: Any) -> Any:
    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> None:
        instruction, registers = given

        def word(at: int) -> Value:
            return ir.element(builder, instruction, ir.WORD(at))

        def argument(at: int) -> Value:
            return builder.add(builder.mul(ir.element(builder, registers, word(at)), word(at + 1)), word(at + 2))

        done = builder.append_basic_block()
        switch = builder.switch(word(1), done)
        for count in range(1, _MOST_ARGUMENTS + 1):
            case = builder.append_basic_block()
            switch.add_case(ir.WORD(count), case)
            builder.position_at_end(case)
            kernel = builder.inttoptr(word(0), llvm.FunctionType(llvm.VoidType(), [ir.WORD] * count).as_pointer())
            builder.call(kernel, [argument(2 + 3 * at) for at in range(count)])
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(instruction, registers), emit


@intrinsic
def _set_float_mode(_: Any, keep: Any, bits: Any) -> Any:
    """Set x86's float control register to `(old & keep) | bits`, and return the old value."""

    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> Value:
        if not ir.IS_X86:
            return ir.INT32(0)
        mode = cgutils.alloca_once(builder, ir.INT32)
        ir.call(builder, "llvm.x86.sse.stmxcsr", llvm.VoidType(), mode)
        old = builder.load(mode)
        builder.store(builder.or_(builder.and_(old, given[0]), given[1]), mode)
        ir.call(builder, "llvm.x86.sse.ldmxcsr", llvm.VoidType(), mode)
        return old

    return types.int32(types.int32, types.int32), emit


@Kernel
def _run_frames(frames: Words, count: int) -> None:
    mode = _set_float_mode(-1, _FLUSH_DENORMALS)  # denormals cost Intel processors a hundred cycles each
    for frame in range(count):
        registers = shift(frames, frame * _FRAME_WORDS)
        instruction = _as_words(registers[0])
        while instruction[0]:
            _execute(instruction, registers)
            instruction = shift(instruction, 2 + 3 * instruction[1])
    _set_float_mode(0, mode)


def frame_runner() -> Callable[[bytes, int], None]:
    """A function of packed frames and their number, which runs them with the GIL released."""
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(_run_frames.compiled.address)
