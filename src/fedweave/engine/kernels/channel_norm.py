"""Group, instance and batch normalisation, over images stored channels last.

Each pass sums over every row's pixels, pools those sums, and applies the result. Only the pooling differs: over a
row's groups of channels, or over the batch. `stats` holds two lists of channels for each row, and so does `sums`.
"""

import math

from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import Lanes, add_to, if_above, inline, load, put, root, shift, spread, store
from fedweave.engine.kernels.machine import Floats, Kernel, Real, my_rows, real

_BLOCK = 64  # pixels, which stay in cache from one vector of channels to the next


@Kernel
def moments(rows: int, pixels: int, channels: int, x: Floats, stats: Floats, share: int) -> None:
    """Each channel's mean and variance."""
    size = pixels * channels
    for row in my_rows(share, rows):
        image, own = shift(x, row * size), shift(stats, 2 * row * channels)
        for first in range(0, pixels, _BLOCK):
            count = min(_BLOCK, pixels - first)
            block, weight = shift(image, first * channels), count / (first + count)
            for c in range(0, channels, LANES):
                live, summed, squares = channels - c, spread(0), spread(0)
                for pixel in range(count):
                    summed += load(block, pixel * channels + c, live)
                mean = summed / count
                for pixel in range(count):
                    centred = load(block, pixel * channels + c, live) - mean
                    squares += centred * centred
                variance = squares / count
                if first:  # Chan's rule, which loses no digits where the mean dwarfs the spread
                    old_mean, old_variance = load(own, c, live), load(own, channels + c, live)
                    gap = mean - old_mean
                    mean = old_mean + gap * weight
                    variance = old_variance + (variance - old_variance + gap * gap * (1 - weight)) * weight
                store(own, c, live, mean)
                store(own, channels + c, live, variance)


@Kernel
def pool_groups(rows: int, channels: int, group: int, stats: Floats, epsilon: Real) -> None:
    """Turn `moments` into each channel's copy of its group's mean and inverse deviation."""
    for row in range(rows):
        means, others = shift(stats, 2 * row * channels), shift(stats, (2 * row + 1) * channels)
        for first in range(0, channels, group):
            mean = variance = 0.0
            for c in range(first, first + group):
                mean += means[c]
            mean /= group
            for c in range(first, first + group):
                variance += others[c] + (means[c] - mean) ** 2
            inverse = 1 / math.sqrt(variance / group + real(epsilon))
            for c in range(first, first + group):
                means[c], others[c] = mean, inverse


@Kernel
def pool_batch(
    rows: int,
    channels: int,
    values: int,
    stats: Floats,
    epsilon: Real,
    running_mean: Floats,
    running_variance: Floats,
    momentum: Real,
) -> None:
    """As `pool_groups`, over the batch's `values` for each channel. With under two, the running statistics serve."""
    for c in range(0, channels, LANES):
        live = channels - c
        mean, variance = load(running_mean, c, live), load(running_variance, c, live)
        if values > 1:
            summed = squares = spread(0)
            for row in range(rows):
                summed += load(stats, 2 * row * channels + c, live)
            mean = summed / rows
            for row in range(rows):
                gap = load(stats, 2 * row * channels + c, live) - mean
                squares += load(stats, (2 * row + 1) * channels + c, live) + gap * gap
            variance = squares / rows
            rate = real(momentum)
            if rate:
                store(running_mean, c, live, load(running_mean, c, live) * (1 - rate) + mean * rate)
                unbiased = variance * (values / (values - 1))
                store(running_variance, c, live, load(running_variance, c, live) * (1 - rate) + unbiased * rate)
        inverse = 1 / root(variance + real(epsilon))
        for row in range(rows):
            store(stats, 2 * row * channels + c, live, mean)
            store(stats, (2 * row + 1) * channels + c, live, inverse)


@inline
def _line(stats: Floats, row: int, channels: int, c: int, scales: Floats) -> tuple[Lanes, Lanes, Lanes]:
    """An output is `(x - mean) * factor + offset`. `scales` holds the layer's weights, then its biases."""
    own, live = shift(stats, 2 * row * channels + c), channels - c
    return load(own, 0, live), load(own, channels, live) * load(scales, c, live), load(scales, channels + c, live)


@Kernel
def normalise(
    rows: int,
    pixels: int,
    channels: int,
    x: Floats,
    stats: Floats,
    scales: Floats,
    floor: Real,
    out: Floats,
    share: int,
) -> None:
    """No output is below `floor`, so a ReLU can be part of this."""
    size, low = pixels * channels, spread(real(floor))
    for row in my_rows(share, rows):
        for first in range(0, pixels, _BLOCK):
            for c in range(0, channels, LANES):
                mean, factor, offset = _line(stats, row, channels, c, scales)
                for pixel in range(first, min(first + _BLOCK, pixels)):
                    at = row * size + pixel * channels + c
                    value = (load(x, at, channels - c) - mean) * factor + offset
                    store(out, at, channels - c, if_above(low, value, low, value))


@Kernel
def step_sums(
    rows: int,
    pixels: int,
    channels: int,
    x: Floats,
    stats: Floats,
    scales: Floats,
    floor: Real,
    out_step: Floats,
    sums: Floats,
    share: int,
) -> None:
    """Clear the steps that `floor` stops. Then sum them: plain, and times the normalised input."""
    size, low = pixels * channels, spread(real(floor))
    for row in my_rows(share, rows):
        own = shift(sums, 2 * row * channels)
        for first in range(0, pixels, _BLOCK):
            for c in range(0, channels, LANES):
                mean, factor, offset = _line(stats, row, channels, c, scales)
                live, plain, aligned = channels - c, spread(0), spread(0)
                for pixel in range(first, min(first + _BLOCK, pixels)):
                    at = row * size + pixel * channels + c
                    centred, step = load(x, at, live) - mean, load(out_step, at, live)
                    if real(floor) > -math.inf:
                        step = if_above(centred * factor + offset, low, step, 0)
                        store(out_step, at, live, step)
                    plain, aligned = plain + step, aligned + step * centred
                put(own, c, live, plain, first)
                put(own, channels + c, live, aligned * load(stats, (2 * row + 1) * channels + c, live), first)


@Kernel
def pool_steps(
    rows: int,
    channels: int,
    group: int,
    values: int,
    sums: Floats,
    scales: Floats,
    weight_step: Floats,
    bias_step: Floats,
) -> None:
    """Step the parameters, and turn `step_sums` into weighted means over `values`: a group's, or with none the batch's.

    Running statistics do not depend on the input, so with under two values the batch's means are zero.
    """
    for half in range(2):
        parameter = weight_step if half else bias_step
        for c in range(0, channels, LANES):
            own, live, summed = shift(sums, half * channels + c), channels - c, spread(0)
            for row in range(rows):
                summed += load(own, 2 * row * channels, live)
            add_to(parameter, c, live, summed)
            mean = summed * load(scales, c, live) / values if values > 1 else spread(0)
            for row in range(0 if group else rows):
                store(own, 2 * row * channels, live, mean)
        for row in range(rows if group else 0):
            own = shift(sums, (2 * row + half) * channels)
            for first in range(0, channels, group):
                weighted = 0.0
                for c in range(first, first + group):
                    weighted += own[c] * scales[c]
                for c in range(first, first + group):
                    own[c] = weighted / values


@Kernel
def normalise_back(
    rows: int,
    pixels: int,
    channels: int,
    x: Floats,
    stats: Floats,
    scales: Floats,
    out_step: Floats,
    sums: Floats,
    x_step: Floats,
    adds: int,
    share: int,
) -> None:
    size = pixels * channels
    for row in my_rows(share, rows):
        for first in range(0, pixels, _BLOCK):
            for c in range(0, channels, LANES):
                (mean, factor, _), live = _line(stats, row, channels, c, scales), channels - c
                inverse = load(stats, (2 * row + 1) * channels + c, live)
                offset = inverse * load(sums, 2 * row * channels + c, live)
                slope = inverse * inverse * load(sums, (2 * row + 1) * channels + c, live)
                for pixel in range(first, min(first + _BLOCK, pixels)):
                    at = row * size + pixel * channels + c
                    step = load(out_step, at, live) * factor - (load(x, at, live) - mean) * slope - offset
                    put(x_step, at, live, step, adds)
