"""A convolution's backward pass through max pooling, where only each window's winner has a step.

That is one pixel in four or fewer, and a ReLU zeroes about half of those, so the kernels work from lists.
There is one list of `windows` slots for each row and filter.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedweave.engine.kernels import ir
from fedweave.engine.kernels.ir import CACHE_LINE, LANES, WORD, Builder, Value
from fedweave.engine.kernels.lanes import shift
from fedweave.engine.kernels.machine import Floats, Indices, Kernel


@Kernel
def list_winners(
    rows: int,
    filters: int,
    windows: int,
    edges: Indices,
    patches: Indices,
    winners: Floats,
    step: Floats,
    counts: Indices,
    places: Indices,
    values: Floats,
) -> None:
    """List the steps that are not zero, and where the patch behind each starts in the convolution's input."""
    for row in range(rows):
        for unit in range(filters):
            first, at, count = (row * filters + unit) * windows, row * windows * filters + unit, 0
            own_places, own_values = shift(places, first), shift(values, first)
            for window in range(windows):
                value, winner = step[at + window * filters], np.int32(winners[at + window * filters])
                own_places[count], own_values[count] = patches[edges[window] + winner], value
                count += value != 0  # no branch, since it could not be predicted
            counts[row * filters + unit] = count


@intrinsic(prefer_literal=True)
def _patch_tile(_: Any, shape: Any, operands: Any) -> Any:
    height, vectors, ragged, to_image = (item.literal_value for item in shape)

    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> None:
        image, runs, weights, run, width, places, values, count = cgutils.unpack_tuple(builder, given[1])
        columns = ir.tile_columns(builder, vectors, width if ragged else None)
        lines = [builder.gep(image, [ir.element(builder, runs, WORD(i))]) for i in range(height)]
        weight_lines = [builder.gep(weights, [builder.mul(WORD(i), run)]) for i in range(height)]
        tile = ir.variables(builder, height, vectors)
        cells = [(i, column, mask, tile[i][j]) for i in range(height) for j, (column, mask) in enumerate(columns)]
        for i, column, mask, cell in cells:
            if to_image:
                builder.store(ir.load(builder, weight_lines[i], column, mask), cell)
            elif not column.constant % CACHE_LINE:
                ir.prefetch(builder, weight_lines[i], column)
        with ir.tight_loop(builder, count) as k:
            place, value = ir.element(builder, places, k), ir.splat(builder, ir.element(builder, values, k))
            for i, column, mask, cell in cells:
                line = builder.gep(lines[i], [place])
                pixels = ir.load(builder, line, column, mask)
                if to_image:
                    ir.store(builder, line, column, ir.fused(builder, value, builder.load(cell), pixels), mask)
                else:
                    ir.multiply_add(builder, cell, value, pixels)
        for i, column, mask, cell in () if to_image else cells:
            old = ir.load(builder, weight_lines[i], column, mask)
            ir.store(builder, weight_lines[i], column, builder.fadd(old, builder.load(cell)), mask)

    return types.void(shape, operands), emit


@cache
def patch_kernel(height: int, vectors: int, ragged: bool, to_image: bool) -> Kernel:
    """For each listed step, add it times its patch to the filter's weights or, with `to_image`, the reverse.

    It covers `width` values in each of `height` runs. In the image these start at `runs[i]`, and in a
    filter's `taps` weights at `i * run`. Tiles are as for `product_kernel`.
    """

    def patches(
        rows: int,
        filters: int,
        windows: int,
        counts: Indices,
        places: Indices,
        values: Floats,
        image: Floats,
        size: int,
        runs: Indices,
        weights: Floats,
        taps: int,
        run: int,
        width: int,
    ) -> None:
        for row in range(rows):
            for j in range(0, width, vectors * LANES):
                for unit in range(filters):
                    first, count = (row * filters + unit) * windows, np.int64(counts[row * filters + unit])
                    if count:
                        pixels, own = shift(image, row * size + j), shift(weights, unit * taps + j)
                        operands = pixels, runs, own, run, width - j, shift(places, first), shift(values, first), count
                        _patch_tile((height, vectors, ragged, to_image), operands)

    return Kernel(patches)
