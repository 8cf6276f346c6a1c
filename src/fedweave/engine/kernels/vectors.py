"""Arithmetic on whole vectors. An output may be the same memory as an input."""

import math

import numpy as np

from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import add_to, load, spread, store, total
from fedweave.engine.kernels.machine import Doubles, Floats, Kernel, Real, real


@Kernel
def clear(out: Floats, size: int) -> None:
    for at in range(0, size, LANES):
        store(out, at, size - at, spread(0))


@Kernel
def scale(out: Floats, size: int, a: Real, x: Floats) -> None:
    for at in range(0, size, LANES):
        store(out, at, size - at, real(a) * load(x, at, size - at))


@Kernel
def blend(out: Floats, size: int, a: Real, x: Floats, b: Real, y: Floats) -> None:
    for at in range(0, size, LANES):
        store(out, at, size - at, real(a) * load(x, at, size - at) + real(b) * load(y, at, size - at))


@Kernel
def add_product(out: Floats, size: int, x: Floats, y: Floats) -> None:
    for at in range(0, size, LANES):
        add_to(out, at, size - at, load(x, at, size - at) * load(y, at, size - at))


@Kernel
def deliver(
    out: Floats, size: int, fresh: int, a: Real, start: Floats, weights: Floats, limit: Real, length: Doubles
) -> None:
    """Measure `weights`. If within `limit`, add `a * (start - weights)` to `out`. Then set `weights` to `start`."""
    even = odd = spread(0)  # two sums hide the latency of adding
    for at in range(0, size, 2 * LANES):
        first, second = load(weights, at, size - at), load(weights, at + LANES, size - at - LANES)
        even, odd = even + first * first, odd + second * second
    length[0] = math.sqrt(total(even + odd))
    usable = length[0] <= real(limit)
    for at in range(0, size, LANES):
        origin, summed = load(start, at, size - at), spread(0) if fresh else load(out, at, size - at)
        if usable:
            summed += real(a) * (origin - load(weights, at, size - at))
        store(out, at, size - at, summed)
        store(weights, at, size - at, origin)


@Kernel
def add_rows(out: Floats, width: int, x: Floats, rows: int) -> None:
    """Add every row of `x` to `out`."""
    for j in range(0, width, LANES):
        even = odd = spread(0)  # two sums hide the latency of adding
        for row in range(0, rows, 2):
            even += load(x, row * width + j, width - j)
            if row + 1 < rows:
                odd += load(x, (row + 1) * width + j, width - j)
        add_to(out, j, width - j, even + odd)


@Kernel
def draw_mask(out: Floats, size: int, seed: int, layer: int, keep: Real) -> None:
    """Dropout's mask: `1 / keep` with probability `keep`, else zero. Each draw is a hash of its position."""
    threshold, kept = np.uint64(real(keep) * 2.0**53), np.float32(1 / real(keep))
    start = np.uint64(seed) + np.uint64(layer) * np.uint64(0xD1342543DE82EF95)
    for at in range(size):
        bits = start + np.uint64(at) * np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        out[at] = kept if (bits ^ (bits >> np.uint64(31))) >> np.uint64(11) < threshold else np.float32(0)
