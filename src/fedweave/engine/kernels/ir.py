"""The processor's vector registers, and LLVM code that works on them.

Numba's own vectoriser keeps no tile of sums in registers, so the kernels spell their vectors out. LLVM
lowers these portable operations to AVX-512, AVX2 or NEON.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import config
from numba.core import cgutils

type Builder = Any
type Value = Any

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
_ENABLED = set(_FEATURES.split(",")) if config.ENABLE_AVX else set()

IS_X86 = binding.get_process_triple().startswith("x86_64")
LANES = 16 if "+avx512f" in _ENABLED else 8 if "+avx" in _ENABLED else 4
REGISTERS = 16 if IS_X86 and LANES < 16 else 32

INT32, WORD = ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT_VECTOR = ir.VectorType(INT32, LANES)
ZERO = ir.Constant(VECTOR, None)
CACHE_LINE = 16
"""In floats."""
_ALIGNMENT = 4


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def pick(builder: Builder, first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """A vector of the given lanes of `first` followed by `second`."""
    return builder.shuffle_vector(first, second, ir.Constant(INT_VECTOR, list(lanes)))


def splat(builder: Builder, scalar: Value) -> Value:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, INT32(0))
    return pick(builder, one, one, [0] * LANES)


def constant(value: float) -> Value:
    return ir.Constant(VECTOR, [float(value)] * LANES)


class Mask(NamedTuple):
    """A vector's first lanes."""

    length: Value
    lanes: Value


def first_lanes(builder: Builder, count: Value) -> Mask:
    capped = builder.trunc(call(builder, "llvm.smin.i64", WORD, count, WORD(LANES)), INT32)
    return Mask(capped, builder.icmp_signed("<", ir.Constant(INT_VECTOR, list(range(LANES))), splat(builder, capped)))


def load(builder: Builder, pointer: Value, at: Value, mask: Mask | None = None) -> Value:
    """A vector from memory. Lanes outside `mask` are zero, and their memory is not touched."""
    address = builder.bitcast(builder.gep(pointer, [at]), VECTOR.as_pointer())
    if mask is None:
        return builder.load(address, align=_ALIGNMENT)
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, address, INT32(_ALIGNMENT), mask.lanes, ZERO)


def store(builder: Builder, pointer: Value, at: Value, value: Value, mask: Mask | None = None) -> None:
    """A `mask` must have at least one lane."""
    address = builder.bitcast(builder.gep(pointer, [at]), value.type.as_pointer())
    if mask is None:
        builder.store(value, address, align=_ALIGNMENT)
    elif LANES == 16:
        call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), value, address, INT32(_ALIGNMENT), mask.lanes)
    else:
        _store_in_pieces(builder, pointer, at, value, mask.length)


def _store_in_pieces(builder: Builder, pointer: Value, at: Value, value: Value, length: Value) -> None:
    """AVX2's masked store takes AMD's processors about twenty cycles, and NEON has none."""
    done = builder.append_basic_block()
    switch = builder.switch(length, done)
    for count in range(1, LANES + 1):
        switch.add_case(INT32(count), case := builder.append_basic_block())
        builder.position_at_end(case)
        size = 1 << (count.bit_length() - 1)
        for first in dict.fromkeys((0, count - size)):  # two that overlap cover any length
            lanes = ir.Constant(ir.VectorType(INT32, size), list(range(first, first + size)))
            store(builder, pointer, builder.add(at, WORD(first)), builder.shuffle_vector(value, value, lanes))
        builder.branch(done)
    builder.position_at_end(done)


def prefetch(builder: Builder, pointer: Value, at: Value) -> None:
    """Any address will do, since it is never read."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(pointer, [at]), INT32(0), INT32(3), INT32(1))


def element(builder: Builder, pointer: Value, at: Value) -> Value:
    """One value from memory. An index comes back widened to a word."""
    value = builder.load(builder.gep(pointer, [at]))
    return builder.sext(value, WORD) if value.type == INT32 else value


def fused(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, x, y, z)


def multiply_add(builder: Builder, total: Value, x: Value, y: Value) -> None:
    """Add `x * y` to the variable `total`."""
    builder.store(fused(builder, x, y, builder.load(total)), total)


def variables(builder: Builder, rows: int, columns: int) -> list[list[Value]]:
    """A tile of vector variables, all zero, which LLVM keeps in registers."""
    return [[cgutils.alloca_once_value(builder, ZERO) for _ in range(columns)] for _ in range(rows)]


def tile_columns(builder: Builder, vectors: int, width: Value = None) -> list[tuple[Value, Mask | None]]:
    """The offset and mask of each vector in a tile's row. Given a `width`, the last vector stops there."""
    last = None if width is None else first_lanes(builder, builder.sub(width, WORD((vectors - 1) * LANES)))
    return [(WORD(j * LANES), last if j == vectors - 1 else None) for j in range(vectors)]


@contextmanager
def tight_loop(builder: Builder, stop: Value, step: int = 1) -> Iterator[Value]:
    """A counting loop that LLVM does not unroll, which would push a full tile out of the registers."""
    module = builder.module
    with cgutils.for_range_slice(builder, WORD(0), stop, WORD(step)) as (index, _):
        yield index
        body = builder.block
    option = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [option], name=str(len(module.metadata)))
    loop.operands = (loop, option)  # a loop's metadata starts with itself
    body.terminator.set_metadata("llvm.loop", loop)


def halves(builder: Builder, first: Value, second: Value) -> tuple[Value, Value]:
    """The even lanes of two vectors, and the odd ones."""
    return pick(builder, first, second, range(0, 2 * LANES, 2)), pick(builder, first, second, range(1, 2 * LANES, 2))


def totals(builder: Builder, vectors: list[Value]) -> list[Value]:
    """Each vector's sum, side by side in the lanes of as few vectors as hold them."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], ZERO], strict=False)
        vectors = [builder.fadd(*halves(builder, *pair)) for pair in pairs]
    return vectors
