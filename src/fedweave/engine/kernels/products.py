"""The two matrix products that dense layers and convolutions are made of, forward and backward."""

from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedweave.engine.kernels import ir
from fedweave.engine.kernels.ir import CACHE_LINE, LANES, REGISTERS, WORD, Builder, Value
from fedweave.engine.kernels.lanes import inline, load, shift, store
from fedweave.engine.kernels.machine import Floats, Indices, Kernel, mine, my_rows

BY_PRODUCT, BY_ROW, BY_COLUMN = range(3)
PACKS_RIGHT, PACKS_LEFT = 1, 2
JUMPS = 5
MOST_VECTORS = 4 if REGISTERS == 32 else 3
_MOST_ROWS = 8  # each row takes an integer register
_DOT_ROWS, _DOT_COLUMNS = (4, 6) if REGISTERS == 32 else (3, 4)
_DOT_COLUMNS = min(_DOT_COLUMNS, LANES)


def tile_rows(vectors: int) -> int:
    """The most rows of `vectors` sums that leave registers for one row of the right factor and one scalar."""
    return min((REGISTERS - vectors - 1) // vectors, 24 // vectors, _MOST_ROWS)


def _last_live(builder: Builder, index: int, live: Value) -> Value:
    """A tile's spare rows repeat its last live one, so that they read valid memory."""
    return ir.call(builder, "llvm.smin.i64", WORD, WORD(index), builder.sub(live, WORD(1)))


@intrinsic(prefer_literal=True)
def _product_tile(_: Any, shape: Any, target: Any, left: Any, right: Any) -> Any:
    height, vectors, ragged = (item.literal_value for item in shape)

    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> None:
        out, out_rows, start, start_moves, live, width = cgutils.unpack_tuple(builder, given[1])
        left, left_rows, taps, depth = cgutils.unpack_tuple(builder, given[2])
        right, stride, coming, coming_stride = cgutils.unpack_tuple(builder, given[3])
        columns = ir.tile_columns(builder, vectors, width if ragged else None)
        rows = [
            builder.gep(left, [ir.element(builder, left_rows, _last_live(builder, i, live))]) for i in range(height)
        ]
        for i in range(height):
            at = ir.element(builder, out_rows, _last_live(builder, i, live))
            for column in range(0, vectors * LANES, CACHE_LINE):
                ir.prefetch(builder, out, builder.add(at, WORD(min(column + CACHE_LINE, vectors * LANES) - 1)))
        sums = ir.variables(builder, height, vectors)
        with ir.tight_loop(builder, depth) as k:
            tap = ir.element(builder, taps, k)
            line = builder.gep(right, [builder.mul(k, stride)])
            if vectors > 1:  # narrower tiles have no load to spare
                ir.prefetch(builder, coming, builder.mul(k, coming_stride))
            factors = [ir.load(builder, line, *column) for column in columns]
            for row, row_sums in zip(rows, sums, strict=True):
                scalar = ir.splat(builder, ir.element(builder, row, tap))
                for factor, total in zip(factors, row_sums, strict=True):
                    ir.multiply_add(builder, total, scalar, factor)
        for i, row_sums in enumerate(sums):
            with builder.if_then(builder.icmp_signed("<", WORD(i), live), likely=True):
                at = ir.element(builder, out_rows, WORD(i))
                into, base = builder.gep(out, [at]), builder.gep(start, [builder.mul(at, start_moves)])
                bases = [ir.load(builder, base, *column) for column in columns]
                for (column, mask), old, total in zip(columns, bases, row_sums, strict=True):
                    ir.store(builder, into, column, builder.fadd(old, builder.load(total)), mask)

    return types.void(shape, target, left, right), emit


@inline
def _copy(out: Floats, source: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(out, at, LANES, load(source, at, count - at))


@Kernel
def panels(out: Floats, source: Floats, depth: int, width: int, stride: int, panel: int, share: int) -> None:
    """Store a right factor with each `panel` of columns together, as `product` reads it."""
    for k in my_rows(share, depth):
        for j in range(0, width, panel):
            for at in range(0, panel, LANES):
                store(out, j * depth + k * panel + at, panel - at, load(source, k * stride + j + at, panel - at))


@cache
def product_kernel(height: int, vectors: int, ragged: bool) -> Kernel:
    """`out[out_rows[i] + j] += Σ_k left[left_rows[i] + taps[k]] * right[k * stride + j]`, tile by tile.

    With `fresh`, each row starts from `bias` instead of from its old values. Rows of `out` may overlap.
    `width` is a whole number of tiles or, if `ragged`, a single tile whose last vector is partly used.
    There are `count` such products, and `jumps` says how far apart their `out`, `left`, `right` and `bias` lie.
    Its next entry multiplies a tile's first `j` in `right`: 1, or the depth if that is stored in `panels`.
    Cores share the work along the axis `split`.

    A `band` of rows takes `block` taps at a time. It first copies together its part of the factors that `packs` names,
    whose lines would otherwise crowd into a few cache sets. To pack `left`, its rows must be neighbours, and `jumps`
    must go on with the taps of the copy, which is `block` by `band`.
    """

    def product(
        out: Floats,
        out_rows: Indices,
        rows: int,
        width: int,
        left: Floats,
        left_rows: Indices,
        taps: Indices,
        depth: int,
        right: Floats,
        stride: int,
        bias: Floats,
        fresh: int,
        count: int,
        jumps: Indices,
        band: int,
        block: int,
        packs: int,
        split: int,
        share: int,
        spare: Floats,
    ) -> None:
        panel = vectors * LANES
        first_row, last_row = mine(share * (split == BY_ROW), rows, height)
        first_column, last_column = mine(share * (split == BY_COLUMN), width, panel)
        for at in my_rows(share * (split == BY_PRODUCT), count):
            into, scalars, lines = shift(out, at * jumps[0]), shift(left, at * jumps[1]), shift(right, at * jumps[2])
            for top in range(first_row, last_row, band):
                bottom, first = min(top + band, last_row), 0
                while first < depth:
                    start, moves = (shift(bias, at * jumps[3]), 0) if fresh and not first else (into, 1)
                    deep, values, own_taps = min(block, depth - first), scalars, shift(taps, first)
                    if packs & PACKS_LEFT:
                        values = shift(spare, block * panel)
                        for k in range(deep):
                            _copy(shift(values, k * band), shift(scalars, left_rows[top] + own_taps[k]), bottom - top)
                        values, own_taps = shift(values, -left_rows[top]), shift(jumps, JUMPS)
                    for j in range(first_column, last_column, panel):
                        line, gap = shift(lines, first * stride + j * jumps[4]), stride
                        # The tiles fetch the next panel of `right` into the cache, a line or so each.
                        last = block * stride if first + block < depth else jumps[2] - first * stride
                        coming = shift(
                            line, panel * jumps[4] if j + panel < last_column else last + (first_column - j) * jumps[4]
                        )
                        if packs & PACKS_RIGHT and not ragged:
                            for k in range(deep):
                                _copy(shift(spare, k * panel), shift(line, k * stride), panel)
                            line, gap = spare, panel
                        lane = 0
                        for row in range(top, bottom, height):
                            sums = shift(into, j), shift(out_rows, row), shift(start, j), moves, bottom - row, width - j
                            factor = (
                                line,
                                gap,
                                shift(coming, min(lane, panel - 1)),
                                stride * (lane < panel + CACHE_LINE),
                            )
                            terms = values, shift(left_rows, row), own_taps, deep
                            _product_tile((height, vectors, ragged), sums, terms, factor)
                            lane += CACHE_LINE
                    first += block

    return Kernel(product)


@intrinsic(prefer_literal=True)
def _dot_tile(_: Any, shape: Any, operands: Any) -> Any:
    height = shape.literal_value

    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> None:
        out, width, live, x, weight, bias, depth = cgutils.unpack_tuple(builder, given[1])
        rows = [builder.gep(x, [builder.mul(WORD(i), depth)]) for i in range(height)]
        columns = [builder.gep(weight, [builder.mul(_last_live(builder, j, live), depth)]) for j in range(_DOT_COLUMNS)]
        sums = ir.variables(builder, height, _DOT_COLUMNS)

        def accumulate(at: Value, mask: ir.Mask | None) -> None:
            inputs = [ir.load(builder, row, at, mask) for row in rows]
            for j, column in enumerate(columns):
                weights = ir.load(builder, column, at, mask)
                for values, row_sums in zip(inputs, sums, strict=True):
                    ir.multiply_add(builder, row_sums[j], values, weights)

        whole = builder.and_(depth, WORD(-LANES))
        with ir.tight_loop(builder, whole, LANES) as at:
            accumulate(at, None)
        with builder.if_then(builder.icmp_signed("<", whole, depth)):
            accumulate(whole, ir.first_lanes(builder, builder.sub(depth, whole)))
        packed = [*ir.totals(builder, [builder.load(total) for row_sums in sums for total in row_sums]), ir.ZERO]
        mask = ir.first_lanes(builder, live)
        biases = ir.load(builder, bias, WORD(0), mask)
        for i in range(height):
            vector, lane = divmod(i * _DOT_COLUMNS, LANES)
            result = ir.pick(builder, packed[vector], packed[vector + 1], range(lane, lane + LANES))
            ir.store(builder, out, builder.mul(WORD(i), width), builder.fadd(result, biases), mask)

    return types.void(shape, operands), emit


@Kernel
def dot_rows(
    out: Floats, rows: int, width: int, x: Floats, weight: Floats, bias: Floats, depth: int, share: int
) -> None:
    """`out = x @ weight.T + bias`, straight from torch's layout, with no lane idle at any batch size."""
    first, last = mine(share, width, _DOT_COLUMNS)
    for j in range(first, last, _DOT_COLUMNS):
        live, weights, biases = min(_DOT_COLUMNS, width - j), shift(weight, j * depth), shift(bias, j)
        for row in range(0, rows, _DOT_ROWS):
            operands = shift(out, row * width + j), width, live, shift(x, row * depth), weights, biases, depth
            if rows - row >= _DOT_ROWS:
                _dot_tile(_DOT_ROWS, operands)
            elif rows - row == 3:
                _dot_tile(3, operands)
            elif rows - row == 2:
                _dot_tile(2, operands)
            else:
                _dot_tile(1, operands)
