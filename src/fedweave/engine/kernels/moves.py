"""Kernels that only rearrange values."""

from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedweave.engine.kernels import ir
from fedweave.engine.kernels.ir import LANES, WORD, Builder, Value
from fedweave.engine.kernels.lanes import add_to, load, shift, store
from fedweave.engine.kernels.machine import Floats, Indices, Kernel, Words, my_rows, my_vectors


@cache
def move_kernel(adds: bool) -> Kernel:
    """For each row, copy or add `count` runs of `run` values. Row `i` comes from the source's row `order[i]`."""

    def move(
        rows: int,
        out: Floats,
        out_size: int,
        out_at: Indices,
        source: Floats,
        source_size: int,
        source_at: Indices,
        order: Words,
        count: int,
        run: int,
        share: int,
    ) -> None:
        for row in my_rows(share, rows) if out_size else range(0 if share >> 16 else rows):  # one core adds to one row
            into, values = shift(out, row * out_size), shift(source, order[row] * source_size)
            if run == 1:
                for at in range(count):
                    into[out_at[at]] = into[out_at[at]] + values[source_at[at]] if adds else values[source_at[at]]
                continue
            for at in range(count):
                to, origin = shift(into, out_at[at]), shift(values, source_at[at])
                for j in range(0, run, LANES):
                    if adds:
                        add_to(to, j, run - j, load(origin, j, run - j))
                    else:
                        store(to, j, run - j, load(origin, j, run - j))

    return Kernel(move)


@intrinsic(prefer_literal=True)
def _transpose_tile(_: Any, adds: Any, target: Any, origin: Any) -> Any:
    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> None:
        out, out_rows, width = cgutils.unpack_tuple(builder, given[1])
        source, source_rows, height = cgutils.unpack_tuple(builder, given[2])
        in_row, in_column = ir.first_lanes(builder, width), ir.first_lanes(builder, height)
        [slots] = ir.variables(builder, 1, LANES)
        for i, slot in enumerate(slots):
            with builder.if_then(builder.icmp_signed("<", WORD(i), height), likely=True):
                builder.store(ir.load(builder, source, ir.element(builder, source_rows, WORD(i)), in_row), slot)
        vectors = [builder.load(slot) for slot in slots]
        for _ in range(LANES.bit_length() - 1):
            evens, odds = zip(
                *map(ir.halves, [builder] * (LANES // 2), vectors[::2], vectors[1::2], strict=True), strict=True
            )
            vectors = [*evens, *odds]
        for j, vector in enumerate(vectors):
            with builder.if_then(builder.icmp_signed("<", WORD(j), width), likely=True):
                at = ir.element(builder, out_rows, WORD(j))
                value = builder.fadd(vector, ir.load(builder, out, at, in_column)) if adds.literal_value else vector
                ir.store(builder, out, at, value, in_column)

    return types.void(adds, target, origin), emit


@cache
def transpose_kernel(adds: bool) -> Kernel:
    """Copy or add `source[source_rows[i] + j]` to `out[out_rows[j] + i]`, for `i < height` and `j < width`."""

    def transpose(
        out: Floats, out_rows: Indices, source: Floats, source_rows: Indices, height: int, width: int, share: int
    ) -> None:
        for i in my_vectors(share, height):
            for j in range(0, width, LANES):
                target = shift(out, i), shift(out_rows, j), width - j
                _transpose_tile(adds, target, (shift(source, j), shift(source_rows, i), height - i))

    return Kernel(transpose)
