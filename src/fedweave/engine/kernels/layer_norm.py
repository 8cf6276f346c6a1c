"""Normalisation along the last axis. `stats` holds each row's mean and inverse deviation."""

import math

from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import add_to, in_first, load, put, shift, spread, store, total
from fedweave.engine.kernels.machine import Floats, Kernel, Real, my_rows, my_vectors, real

_BLOCK = 32  # rows, which stay in cache from one column to the next


@Kernel
def layer_norm(
    rows: int,
    width: int,
    x: Floats,
    stats: Floats,
    weight: Floats,
    centres: int,
    bias: Floats,
    epsilon: Real,
    out: Floats,
    share: int,
) -> None:
    """Unless it `centres`, the mean counts as zero, as in RMSNorm."""
    for row in my_rows(share, rows):
        values, result, summed, squares = shift(x, row * width), shift(out, row * width), spread(0), spread(0)
        for j in range(0, width * centres, LANES):
            summed += load(values, j, width - j)
        stats[2 * row] = total(summed) / width
        mean = spread(stats[2 * row])
        for j in range(0, width, LANES):
            centred = in_first(width - j, load(values, j, width - j) - mean, 0)
            squares += centred * centred
        stats[2 * row + 1] = 1 / math.sqrt(total(squares) / width + real(epsilon))
        inverse = spread(stats[2 * row + 1])
        for j in range(0, width, LANES):
            normal = (load(values, j, width - j) - mean) * inverse
            store(result, j, width - j, normal * load(weight, j, width - j) + load(bias, j, width - j))


@Kernel
def layer_norm_back(
    rows: int,
    width: int,
    x: Floats,
    stats: Floats,
    weight: Floats,
    centres: int,
    out_step: Floats,
    x_step: Floats,
    adds: int,
    share: int,
) -> None:
    for row in my_rows(share, rows):
        values, steps, back = shift(x, row * width), shift(out_step, row * width), shift(x_step, row * width)
        mean, inverse, plain, aligned = spread(stats[2 * row]), spread(stats[2 * row + 1]), spread(0), spread(0)
        for j in range(0, width, LANES):
            step = load(steps, j, width - j) * load(weight, j, width - j)
            plain, aligned = plain + step, aligned + step * (load(values, j, width - j) - mean)
        offset, slope = spread(centres * total(plain) / width), inverse * inverse * (total(aligned) / width)
        for j in range(0, width, LANES):
            step = load(steps, j, width - j) * load(weight, j, width - j)
            put(back, j, width - j, (step - offset - (load(values, j, width - j) - mean) * slope) * inverse, adds)


@Kernel
def layer_norm_steps(
    rows: int,
    width: int,
    x: Floats,
    stats: Floats,
    out_step: Floats,
    weight_step: Floats,
    bias_step: Floats,
    share: int,
) -> None:
    for first in range(0, rows, _BLOCK):
        for j in my_vectors(share, width):
            plain = aligned = spread(0)
            for row in range(first, min(first + _BLOCK, rows)):
                step = load(out_step, row * width + j, width - j)
                normal = (load(x, row * width + j, width - j) - stats[2 * row]) * stats[2 * row + 1]
                plain, aligned = plain + step, aligned + step * normal
            add_to(bias_step, j, width - j, plain)
            add_to(weight_step, j, width - j, aligned)
