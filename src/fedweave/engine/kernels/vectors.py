"""Arithmetic on whole vectors. An output may be the same memory as an input."""

import math
from typing import Any

import numpy as np

from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import add_to, inline, load, put, spread, store, total
from fedweave.engine.kernels.machine import Doubles, Floats, Kernel, Real, mine, my_vectors, real

_SUMMED = 4096  # values, which stay in cache from one column to the next


@Kernel
def clear(out: Floats, size: int, share: int) -> None:
    for at in my_vectors(share, size):
        store(out, at, size - at, spread(0))


@Kernel
def scale(out: Floats, size: int, a: Real, x: Floats, share: int) -> None:
    for at in my_vectors(share, size):
        store(out, at, size - at, real(a) * load(x, at, size - at))


@Kernel
def blend(out: Floats, size: int, a: Real, x: Floats, b: Real, y: Floats, share: int) -> None:
    for at in my_vectors(share, size):
        store(out, at, size - at, real(a) * load(x, at, size - at) + real(b) * load(y, at, size - at))


@Kernel
def multiply(out: Floats, size: int, x: Floats, y: Floats, adds: int, share: int) -> None:
    for at in my_vectors(share, size):
        put(out, at, size - at, load(x, at, size - at) * load(y, at, size - at), adds)


@Kernel
def divide(out: Floats, size: int, x: Floats, y: Floats, share: int) -> None:
    for at in my_vectors(share, size):
        store(out, at, size - at, load(x, at, size - at) / load(y, at, size - at))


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
def add_rows(out: Floats, width: int, x: Floats, rows: int, share: int) -> None:
    """Add every row of `x` to `out`."""
    block = max(_SUMMED // width, 8)
    for first in range(0, rows, block):
        last = min(first + block, rows)
        for j in my_vectors(share, width):
            even = odd = spread(0)  # two sums hide the latency of adding
            for row in range(first, last, 2):
                even += load(x, row * width + j, width - j)
                if row + 1 < last:
                    odd += load(x, (row + 1) * width + j, width - j)
            add_to(out, j, width - j, even + odd)


@inline
def _mixed(bits: Any) -> Any:
    """MurmurHash3's last step. Numba widens every result, and vectors of 32 bits are several times as fast."""
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@Kernel
def draw_mask(out: Floats, size: int, seed: int, layer: int, keep: Real, share: int) -> None:
    """Dropout's mask: `1 / keep` with probability `keep`, else zero. Each draw is a hash of its position."""
    threshold, kept = np.uint32(real(keep) * (2.0**32 - 1)), np.float32(1 / real(keep))
    low = _mixed(np.uint32(seed + layer * 0x9E3779B9))
    high = _mixed(np.uint32((seed >> 32) + low))
    first, last = mine(share, size, LANES)
    for at in range(first, last):
        bits = _mixed(np.uint32(_mixed(np.uint32(np.uint32(at) + low)) ^ high))
        out[at] = kept if bits < threshold else np.float32(0)
