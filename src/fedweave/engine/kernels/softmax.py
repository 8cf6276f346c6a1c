"""Softmax over the last axis, and the cross-entropy loss."""

import math
from functools import cache

import numpy as np

from fedweave.core.batches import PADDING
from fedweave.engine.kernels.activations import exp
from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import if_above, in_first, inline, largest, load, put, shift, spread, store, total
from fedweave.engine.kernels.machine import Doubles, Floats, Kernel, Real, Words, my_rows, real


@inline
def _exponentials(out: Floats, x: Floats, width: int) -> tuple[float, float]:
    """Write `exp(x - max(x))`. Returns that maximum, and the sum."""
    highest, summed = spread(-math.inf), spread(0)
    for j in range(0, width, LANES):
        values = in_first(width - j, load(x, j, width - j), -math.inf)
        highest = if_above(values, highest, values, highest)
    top = largest(highest)
    for j in range(0, width, LANES):
        values = in_first(width - j, exp(load(x, j, width - j) - top), 0)
        store(out, j, width - j, values)
        summed += values
    return top, total(summed)


@Kernel
def cross_entropy(
    step: Floats,
    logits: Floats,
    rows: int,
    positions: int,
    width: int,
    labels: Words,
    order: Words,
    shifts: int,
    factor: Real,
    weight: Real,
    result: Doubles,
    tallies: int,
    tally: Words,
) -> None:
    """Add `weight` times the loss to `result[0]` and the right answers to `result[1]`.

    `step` is `factor` times the gradient. With `shifts`, a position's label is the next one's. With `tallies`, also
    add each class's right answers and rows to its pair in `tally`.
    """
    for at in range(rows * positions):
        x, out, position = shift(logits, at * width), shift(step, at * width), at % positions + shifts
        label = labels[order[at // positions] * positions + position] if position < positions else PADDING
        if label == PADDING:
            for j in range(0, width, LANES):
                store(out, j, width - j, spread(0))
            continue
        if not 0 <= label < width:  # labels were checked, but their memory is the caller's
            result[0], label = np.nan, 0
        top, summed = _exponentials(out, x, width)
        loss = math.log(summed) + (top - x[label])
        is_right = x[label] == top and loss == loss
        for j in range(label if is_right else 0):  # of equals, the first is the answer
            is_right &= x[j] != top
        result[0] += real(weight) * loss
        result[1] += is_right
        if tallies:
            tally[2 * label] += is_right
            tally[2 * label + 1] += 1
        for j in range(0, width, LANES):
            store(out, j, width - j, load(out, j, width - j) * (real(factor) / summed))
        out[label] -= real(factor)


@cache
def softmax_kernels(log: bool) -> tuple[Kernel, Kernel]:
    """With `safe`, a row that is masked throughout gives zeros, as in attention."""

    def softmax(out: Floats, rows: int, width: int, x: Floats, safe: int, share: int) -> None:
        for row in my_rows(share, rows):
            values, result = shift(x, row * width), shift(out, row * width)
            top, summed = _exponentials(result, values, width)
            scale = math.log(summed) if log else 1 / summed
            for j in range(0, width, LANES):
                if log:
                    store(result, j, width - j, load(values, j, width - j) - top - scale)
                else:
                    is_masked = safe and top == -math.inf
                    store(result, j, width - j, spread(0) if is_masked else load(result, j, width - j) * scale)

    def softmax_back(
        x_step: Floats, rows: int, width: int, out: Floats, out_step: Floats, adds: int, share: int
    ) -> None:
        for row in my_rows(share, rows):
            first, sums = row * width, spread(0)
            for j in range(0, width, LANES):
                step = load(out_step, first + j, width - j)
                sums += step if log else step * load(out, first + j, width - j)
            summed = total(sums)
            for j in range(0, width, LANES):
                step, value = load(out_step, first + j, width - j), load(out, first + j, width - j)
                put(x_step, first + j, width - j, step - exp(value) * summed if log else value * (step - summed), adds)

    return Kernel(softmax), Kernel(softmax_back)
