"""Pooling over images stored channels last. Window `w` covers the pixels at `places[edges[w]:edges[w + 1]]`."""

from functools import cache

from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import add_to, if_above, if_equal, load, put, shift, spread, store
from fedweave.engine.kernels.machine import Floats, Indices, Kernel, my_rows


@cache
def max_pool_kernel(backward: bool) -> Kernel:
    """For a `backward` pass to come, it also notes where in its window each first maximum lies."""

    def max_pool(
        rows: int,
        x: Floats,
        size: int,
        channels: int,
        windows: int,
        edges: Indices,
        places: Indices,
        out: Floats,
        winners: Floats,
        share: int,
    ) -> None:
        for row in my_rows(share, rows):
            image = shift(x, row * size)
            for window in range(windows):
                first, at = edges[window], (row * windows + window) * channels
                for c in range(0, channels, LANES):
                    best, winner = load(image, places[first] + c, channels - c), spread(0)
                    for place in range(1, edges[window + 1] - first):
                        value = load(image, places[first + place] + c, channels - c)
                        if backward:
                            winner = if_above(value, best, place, winner)
                        best = if_equal(value, value, if_above(value, best, value, best), value)
                    store(out, at + c, channels - c, best)
                    if backward:
                        store(winners, at + c, channels - c, winner)

    return Kernel(max_pool)


@Kernel
def max_pool_back(
    rows: int,
    x: Floats,
    size: int,
    channels: int,
    windows: int,
    edges: Indices,
    places: Indices,
    out: Floats,
    winners: Floats,
    adds: int,
    share: int,
) -> None:
    """Here `x` and `out` are steps."""
    for row in my_rows(share, rows):
        image = shift(x, row * size)
        for window in range(windows):
            first, at = edges[window], (row * windows + window) * channels
            for c in range(0, channels, LANES):
                winner, step = load(winners, at + c, channels - c), load(out, at + c, channels - c)
                for place in range(edges[window + 1] - first):
                    put(image, places[first + place] + c, channels - c, if_equal(winner, place, step, 0), adds)


@cache
def mean_pool_kernel(backward: bool) -> Kernel:
    """Each window's sum times its entry in `factors`. Backward, `x` and `out` are steps."""

    def mean_pool(
        rows: int,
        x: Floats,
        size: int,
        channels: int,
        windows: int,
        edges: Indices,
        places: Indices,
        out: Floats,
        factors: Floats,
        share: int,
    ) -> None:
        for row in my_rows(share, rows):
            image = shift(x, row * size)
            for window in range(windows):
                at = (row * windows + window) * channels
                for c in range(0, channels, LANES):
                    if backward:
                        share = load(out, at + c, channels - c) * factors[window]
                        for place in range(edges[window], edges[window + 1]):
                            add_to(image, places[place] + c, channels - c, share)
                    else:
                        summed = spread(0)
                        for place in range(edges[window], edges[window + 1]):
                            summed += load(image, places[place] + c, channels - c)
                        store(out, at + c, channels - c, summed * factors[window])

    return Kernel(mean_pool)
