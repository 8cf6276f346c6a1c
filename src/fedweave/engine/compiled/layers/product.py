"""Cutting a matrix product into the tiles that suit its shape."""

from typing import NamedTuple

import numpy as np

from fedweave.engine.compiled.assembly import Operand, Region, per_row, table
from fedweave.engine.compiled.builder import Builder
from fedweave.engine.kernels.channelwise import channelwise
from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.products import MOST_VECTORS, product_kernel, tile_rows

_RIGHT_BLOCK = 6 * 1024  # floats of the right factor that stay in the first-level cache
_SHORTEST_BLOCK = 64


class Axis(NamedTuple):
    """Offsets into a region, of which a pass uses the first `used`."""

    offsets: np.ndarray
    used: Operand | int


def fixed(offsets: np.ndarray) -> Axis:
    return Axis(offsets.ravel(), offsets.size)


def each_row(builder: Builder, size: int, offsets: np.ndarray) -> Axis:
    """`offsets` within every row of a buffer whose rows have `size` values."""
    return Axis(np.add.outer(np.arange(builder.capacity) * size, offsets.ravel()).ravel(), per_row(offsets.size))


def product(
    builder: Builder,
    out: tuple[Region, Axis],
    left: tuple[Region, Axis, Axis],
    right: tuple[Region, int],
    width: int,
    bias: Region | None = None,
) -> None:
    """For `j < width`: `out[rows[i] + j] += Σ_k left[rows[i] + taps[k]] * right[k * stride + j]`.

    With a `bias`, the sum is added to that instead of to the old value.
    """
    (out_values, out_rows), (left_values, left_rows, taps), (right_values, stride) = out, left, right
    if out_rows.used != left_rows.used:
        raise IndexError("a product's sides differ in their rows")
    out_values = out_values.part(0, int(out_rows.offsets.max()) + width)
    left_values = left_values.part(0, int(left_rows.offsets.max() + taps.offsets.max()) + 1)
    right_values = right_values.part(0, (len(taps.offsets) - 1) * stride + width)
    tables = {"out_rows": table(out_rows.offsets), "left_rows": table(left_rows.offsets), "taps": table(taps.offsets)}
    for first, columns, vectors in column_spans(width):
        builder.run(
            product_kernel(_height(out_rows.used, vectors), vectors, columns % LANES != 0),
            out=out_values.part(first),
            rows=out_rows.used,
            width=columns,
            left=left_values,
            depth=taps.used,
            right=right_values.part(first),
            stride=stride,
            block=max(_SHORTEST_BLOCK, _RIGHT_BLOCK // columns),
            bias=out_values if bias is None else bias.part(first, columns),
            fresh=bias is not None,
            **tables,
        )


def channelwise_product(
    builder: Builder,
    out: tuple[Region, Axis],
    left: tuple[Region, Axis, Axis],
    right: tuple[Region, Axis, Axis],
    width: int,
    bias: Region | None = None,
) -> None:
    """Like `product`, but column `j` of the result takes column `j` of both factors."""
    (out_values, out_rows), depth = out, left[2].used
    factors: dict[str, Region] = {}
    for name, (values, rows, taps) in (("left", left), ("right", right)):
        if (rows.used, taps.used) != (out_rows.used, depth):
            raise IndexError("a product's sides differ in their rows")
        factors[name] = values.part(0, int(rows.offsets.max() + taps.offsets.max()) + width)
        factors |= {f"{name}_rows": table(rows.offsets), f"{name}_taps": table(taps.offsets)}
    builder.run(
        channelwise,
        out=out_values.part(0, int(out_rows.offsets.max()) + width),
        out_rows=table(out_rows.offsets),
        rows=out_rows.used,
        width=width,
        depth=depth,
        bias=out_values if bias is None else bias.part(0, width),
        fresh=bias is not None,
        **factors,
    )


def column_spans(width: int) -> list[tuple[int, int, int]]:
    """(first column, columns, vectors per tile): whole tiles, then one narrower tile for the rest."""
    vectors = -(-width // LANES)
    tile = MOST_VECTORS - 1 if vectors % MOST_VECTORS and not vectors % (MOST_VECTORS - 1) else MOST_VECTORS
    whole = width - width % (tile * LANES)
    spans = [(0, whole, tile), (whole, width - whole, -(-(width - whole) // LANES))]
    return [span for span in spans if span[1]]


def _height(rows: Operand | int, vectors: int) -> int:
    """The tallest tile, or a slightly shorter one where that wastes fewer rows."""
    tallest = tile_rows(vectors)
    if isinstance(rows, Operand):
        return tallest
    return min((tallest, tallest - 1), key=lambda height: -(-rows // height) * (height + 0.5))
