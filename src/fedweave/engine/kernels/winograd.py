"""The changes of basis that let a convolution do with fewer multiplications: Lavin and Gray, arXiv 1509.09308.

Along one axis, `outputs` neighbouring results of a filter of `taps` are `R' ((F filter) * (I inputs))`. That takes
only as many products as there are inputs, and those are the tile's *points*.
"""

from collections.abc import Iterable
from functools import cache, reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedweave.engine.kernels import ir
from fedweave.engine.kernels.ir import LANES, WORD, Builder, Value
from fedweave.engine.kernels.lanes import shift, spread, store
from fedweave.engine.kernels.machine import Floats, Indices, Kernel, my_rows, my_vectors

# Where the polynomials are evaluated, beside infinity. These lose about a third as much to rounding as 0, ±1, ±2.
_PLACES = {1: (), 4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
_NOISE = 2.0**-17  # of a tile's largest result

Role = Literal["inputs", "filter", "results"]


class Tiling(NamedTuple):
    """Of one axis."""

    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def basis(self, role: Role) -> np.ndarray:
        """`I`, `F` or `R`, each with a row for every point."""

        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(_PLACES[self.points], count, True), np.eye(count)[-1:]])

        inverse = np.linalg.inv(powers(self.points)).T.round(12)
        leading = np.array([[row[row != 0][-1]] for row in inverse])  # a factor of one costs no multiplication
        return {"inputs": inverse / leading, "filter": powers(self.taps) * leading, "results": powers(self.outputs)}[
            role
        ]


def tilings(taps: int) -> list[Tiling]:
    return [Tiling(outputs, taps) for outputs in {1: (1,), 3: (4, 2), 5: (2,)}.get(taps, ())]


def _times(builder: Builder, matrix: np.ndarray, vectors: list[Value]) -> list[Value]:
    """The places come in pairs of opposite sign, so sums over even and odd columns, or over pairs, recur."""
    columns = np.arange(matrix.shape[1])
    has_pairs = matrix.shape[1] > 2 and np.allclose(abs(matrix[:, 1]), abs(matrix[:, 2]))
    groups = (columns + 1) // 2 if has_pairs else columns % 2

    def summed(terms: list[tuple[float, Value]]) -> Value:
        (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else builder.fmul(ir.constant(factor), total)
        for factor, value in others:
            if abs(factor) == 1:
                total = (builder.fadd if factor > 0 else builder.fsub)(total, value)
            else:
                total = ir.fused(builder, ir.constant(factor), value, total)
        return total

    def part(row: np.ndarray, members: np.ndarray) -> tuple[float, Value]:  # LLVM computes equal ones once
        return row[members[-1]], summed([(round(row[at] / row[members[-1]], 9), vectors[at]) for at in members])

    used = ([np.flatnonzero((groups == group) & (row != 0)) for group in set(groups)] for row in matrix.round(9))
    return [
        summed([part(row, own) for own in sets if len(own)]) for row, sets in zip(matrix.round(9), used, strict=True)
    ]


def _without_noise(builder: Builder, tile: list[list[Value]]) -> list[list[Value]]:
    """A blank patch must give exactly zero, or the rounding error from its neighbours would open a ReLU."""
    sizes = {value: ir.call(builder, f"llvm.fabs.v{LANES}f32", ir.VECTOR, value) for line in tile for value in line}
    largest = reduce(lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), sizes.values())
    noise = builder.fmul(largest, ir.constant(_NOISE))
    is_noise = {value: builder.fcmp_ordered("<", size, noise) for value, size in sizes.items()}
    return [[builder.select(is_noise[value], ir.ZERO, value) for value in line] for line in tile]


@intrinsic(prefer_literal=True)
def _transform_tile(_: Any, form: Any, operands: Any) -> Any:
    *sizes, role, to_points, ragged = (item.literal_value for item in form)
    bases = [Tiling(*axis).basis(role) for axis in (sizes[:2], sizes[2:])]
    down, across = bases if to_points else (basis.T for basis in bases)

    def emit(_: Any, builder: Builder, signature: Any, given: list[Value]) -> None:
        image, places, outside, points, stride, bias, adds, live = cgutils.unpack_tuple(builder, given[1])
        mask, start = ir.first_lanes(builder, live) if ragged else None, WORD(0)

        def pixel(at: int) -> Value:
            place = ir.element(builder, places, WORD(at))
            return builder.select(builder.icmp_signed("<", place, start), outside, builder.gep(image, [place]))

        def point(at: int) -> Value:
            return builder.gep(points, [builder.mul(stride, WORD(at))])

        source, target = (pixel, point) if to_points else (point, pixel)
        lines = []
        for first in range(0, down.shape[1] * across.shape[1], across.shape[1]):
            values = [ir.load(builder, source(first + at), start, mask) for at in range(across.shape[1])]
            lines.append(_times(builder, across, values))
        columns: Iterable[list[Value]] = (_times(builder, down, list(column)) for column in zip(*lines, strict=True))
        if role == "results" and not to_points:
            columns = _without_noise(builder, list(columns))
        for j, column in enumerate(columns):
            for i, value in enumerate(column):
                address = target(i * len(across) + j)
                if not to_points:
                    base = builder.select(builder.icmp_signed("!=", adds, start), address, bias)
                    value = builder.fadd(value, ir.load(builder, base, start, mask))
                ir.store(builder, address, start, value, mask)

    return types.void(form, operands), emit


@cache
def transform_kernel(down: Tiling, across: Tiling, role: Role, to_points: bool, ragged: bool) -> Kernel:
    """From each tile of each image to its points or, by the transposed basis, back.

    A tile's `pixels` lie at `places`, where -1 stands for one outside the image. Point `p` of the `i`th tile lies at
    `p * stride + i * channels`. On the way back, the result is added to the image if it `adds`, and else to `bias`.
    Filters are one tile, of very many channels.
    """
    (high, tall), (wide, broad), is_filter = down, across, int(role == "filter")

    def transform(
        rows: int,
        tiles: int,
        pixels: int,
        channels: int,
        image: Floats,
        size: int,
        places: Indices,
        points: Floats,
        stride: int,
        bias: Floats,
        adds: int,
        share: int,
        spare: Floats,
    ) -> None:
        store(spare, 0, LANES, spread(0))
        for row in my_rows(share * (1 - is_filter), rows):
            for tile in range(tiles):
                own, first = shift(places, tile * pixels), (row * tiles + tile) * channels
                for c in my_vectors(share * is_filter, channels):
                    source, target = shift(image, row * size + c), shift(points, first + c)
                    operands = source, own, spare, target, stride, shift(bias, c), adds, channels - c
                    _transform_tile((high, tall, wide, broad, role, to_points, ragged), operands)

    return Kernel(transform)
