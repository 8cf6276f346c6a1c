"""Group normalisation over images stored channels last.

`stats` holds, per row, each channel's copy of its group's mean, then of its inverse deviation.
"""

import math

from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import add_to, inline, load, shift, spread, store
from fedweave.engine.kernels.machine import Floats, Kernel, Real, real


@inline
def _average_within_groups(sums: Floats, channels: int, group: int, pixels: int) -> None:
    for first in range(0, channels, group):
        summed = 0.0
        for c in range(first, first + group):
            summed += sums[c]
        for c in range(first, first + group):
            sums[c] = summed / (group * pixels)


@Kernel
def group_norm(
    rows: int,
    pixels: int,
    channels: int,
    group: int,
    x: Floats,
    stats: Floats,
    weight: Floats,
    bias: Floats,
    epsilon: Real,
    out: Floats,
) -> None:
    size = pixels * channels
    for row in range(rows):
        image, result = shift(x, row * size), shift(out, row * size)
        means, inverses = shift(stats, 2 * row * channels), shift(stats, (2 * row + 1) * channels)
        for c in range(0, channels, LANES):
            summed = spread(0)
            for at in range(c, size, channels):
                summed += load(image, at, channels - c)
            store(means, c, channels - c, summed)
        _average_within_groups(means, channels, group, pixels)
        for c in range(0, channels, LANES):
            mean, summed = load(means, c, channels - c), spread(0)
            for at in range(c, size, channels):
                centred = load(image, at, channels - c) - mean
                summed += centred * centred
            store(inverses, c, channels - c, summed)
        _average_within_groups(inverses, channels, group, pixels)
        for c in range(channels):
            inverses[c] = 1 / math.sqrt(inverses[c] + real(epsilon))
        for c in range(0, channels, LANES):
            live = channels - c
            mean, offset = load(means, c, live), load(bias, c, live)
            factor = load(inverses, c, live) * load(weight, c, live)
            for at in range(c, size, channels):
                store(result, at, live, (load(image, at, live) - mean) * factor + offset)


@Kernel
def group_norm_back(
    rows: int,
    pixels: int,
    channels: int,
    group: int,
    x: Floats,
    stats: Floats,
    weight: Floats,
    out_step: Floats,
    x_step: Floats,
    weight_step: Floats,
    bias_step: Floats,
    scratch: Floats,
) -> None:
    size, plain, aligned = pixels * channels, scratch, shift(scratch, channels)
    for row in range(rows):
        image, steps, back = shift(x, row * size), shift(out_step, row * size), shift(x_step, row * size)
        means, inverses = shift(stats, 2 * row * channels), shift(stats, (2 * row + 1) * channels)
        for c in range(0, channels, LANES):
            live = channels - c
            mean, summed, weighted = load(means, c, live), spread(0), spread(0)
            for at in range(c, size, channels):
                step = load(steps, at, live)
                summed += step
                weighted += step * (load(image, at, live) - mean)
            weighted *= load(inverses, c, live)
            add_to(bias_step, c, live, summed)
            add_to(weight_step, c, live, weighted)
            store(plain, c, live, summed * load(weight, c, live))
            store(aligned, c, live, weighted * load(weight, c, live))
        _average_within_groups(plain, channels, group, pixels)
        _average_within_groups(aligned, channels, group, pixels)
        for c in range(0, channels, LANES):
            live = channels - c
            mean, inverse = load(means, c, live), load(inverses, c, live)
            of_step, of_centred = inverse * load(weight, c, live), inverse * inverse * load(aligned, c, live)
            offset = inverse * load(plain, c, live)
            for at in range(c, size, channels):
                centred = load(image, at, live) - mean
                add_to(back, at, live, load(steps, at, live) * of_step - centred * of_centred - offset)
