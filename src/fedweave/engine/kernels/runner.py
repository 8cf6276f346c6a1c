"""Runs frames without the GIL, and lets idle cores take parts of their instructions.

A runner offers an instruction on its *board*. Whoever counts `_LEFT` down by one has taken that part, and the runner
goes on only when every part is done. So it never waits for a core that has taken nothing.
"""

import ctypes
from typing import Any

import torch
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedweave.engine.kernels import ir
from fedweave.engine.kernels.ir import Builder, Value
from fedweave.engine.kernels.lanes import inline, shift
from fedweave.engine.kernels.machine import FRAME, MOST_ARGUMENTS, SPARE_FLOATS, Kernel, Register, Words

_FRAME_WORDS, _SHARE, _SPARE = FRAME.size // 8, int(Register.SHARE), int(Register.SPARE)
_FLUSH_DENORMALS = 0x8040  # they cost Intel processors a hundred cycles each
# A runner's memory, in words: its registers, its board with each busy word on a cache line of its own, and the spare.
_HELPERS, _LEFT, _INSTRUCTION, _FRAME, _PARTS, _DONE, _BOARD_END = 16, 32, 33, 34, 35, 48, 64
_PATIENCE = 50_000  # looks at an empty board, about a millisecond's worth


@intrinsic
def _as_words(_: Any, address: Any) -> Any:
    signature = types.CPointer(types.int64)(types.int64)
    return signature, lambda _, builder, __, given: builder.inttoptr(given[0], ir.WORD.as_pointer())


@intrinsic
def _address(_: Any, words: Any) -> Any:
    return types.int64(words), lambda _, builder, __, given: builder.ptrtoint(given[0], ir.WORD)


@intrinsic
def _look(_: Any, word: Any) -> Any:
    return types.int64(word), lambda _, builder, __, given: builder.load_atomic(given[0], "acquire", 8)


@intrinsic
def _increase(_: Any, word: Any, by: Any) -> Any:
    return types.int64(word, types.int64), lambda _, builder, __, given: builder.atomic_rmw("add", *given, "seq_cst")


@intrinsic
def _replace(_: Any, word: Any, old: Any, new: Any) -> Any:
    """Returns whether the word was still `old`."""
    signature = types.boolean(word, types.int64, types.int64)
    return signature, lambda _, builder, __, given: builder.extract_value(builder.cmpxchg(*given, "seq_cst"), 1)


@intrinsic
def _pause(_: Any) -> Any:
    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> None:
        if ir.IS_X86:
            ir.call(builder, "llvm.x86.sse2.pause", llvm.VoidType())

    return types.void(), emit


@intrinsic
def _call(_: Any, instruction: Any, registers: Any) -> Any:
    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> None:
        instruction, registers = given

        def word(at: int) -> Value:
            return ir.element(builder, instruction, ir.WORD(at))

        done, arguments = builder.append_basic_block(), []
        for count in range(1, MOST_ARGUMENTS + 1):
            register, factor, offset, most = (word(4 * count + at) for at in range(-1, 3))
            value = builder.add(builder.mul(ir.element(builder, registers, register), factor), offset)
            arguments.append(ir.call(builder, "llvm.smin.i64", ir.WORD, value, most))
            with builder.if_then(builder.icmp_signed("==", word(1), ir.WORD(count))):
                kind = llvm.FunctionType(llvm.VoidType(), [ir.WORD] * count)
                builder.call(builder.inttoptr(word(0), kind.as_pointer()), arguments)
                builder.branch(done)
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


@inline
def _take_frame(own: Words, frame: Words) -> None:
    for at in range(_FRAME_WORDS):
        own[at] = frame[at]
    own[_SHARE], own[_SPARE] = 0, _address(shift(own, _BOARD_END))


@inline
def _take_part(own: Words, board: Words) -> bool:
    left = _look(shift(board, _LEFT))
    if not (left and _replace(shift(board, _LEFT), left, left - 1)):
        return False
    _take_frame(own, _as_words(board[_FRAME]))
    own[_SHARE] = (left - 1) << 16 | board[_PARTS]
    _call(_as_words(board[_INSTRUCTION]), own)
    own[_SHARE] = 0
    _increase(shift(board, _DONE), 1)
    return True


@Kernel
def _run_frames(own: Words, frames: Words, count: int) -> None:
    mode = _set_float_mode(-1, _FLUSH_DENORMALS)
    for at in range(count):
        frame = shift(frames, at * _FRAME_WORDS)
        _take_frame(own, frame)
        instruction = _as_words(frame[0])
        while instruction[0]:
            parts = min(instruction[2], _look(shift(own, _HELPERS)) + 1)
            if parts < 2:
                _call(instruction, own)
            else:
                own[_INSTRUCTION], own[_FRAME], own[_PARTS], own[_DONE] = (
                    _address(instruction),
                    _address(frame),
                    parts,
                    0,
                )
                _increase(shift(own, _LEFT), parts)
                while _look(shift(own, _DONE)) < parts:
                    if not _take_part(own, own):
                        _pause()
            instruction = shift(instruction, 3 + 4 * instruction[1])
    _set_float_mode(0, mode)


@Kernel
def _assist(own: Words, board: Words, parts: int) -> None:
    mode, waited = _set_float_mode(-1, _FLUSH_DENORMALS), 0
    _increase(shift(board, _HELPERS), 1)
    while parts and waited < _PATIENCE:
        if _take_part(own, board):
            parts, waited = parts - 1, 0
        else:
            waited += 1
            _pause()
    _increase(shift(board, _HELPERS), -1)
    _set_float_mode(0, mode)


class Runner:
    """One core's end of the machine."""

    def __init__(self) -> None:
        self._memory = torch.zeros(_BOARD_END + SPARE_FLOATS // 2, dtype=torch.int64)  # aligned to a cache line
        self._own, word = self._memory.data_ptr(), ctypes.c_int64
        self._run = ctypes.CFUNCTYPE(None, word, ctypes.c_char_p, word)(_run_frames.compiled.address)

    def run(self, frames: bytes, count: int) -> None:
        self._run(self._own, frames, count)

    def assist(self, other: Runner, parts: int = 1000) -> None:
        """Until it has done that many parts of the other's instructions, or none has been offered for a while."""
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(_assist.compiled.address)(self._own, other._own, parts)
