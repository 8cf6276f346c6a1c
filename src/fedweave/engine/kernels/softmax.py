"""Softmax over the last axis, and the cross-entropy loss."""

import math
from functools import cache

import numpy as np

from fedweave.engine.kernels.activations import exp
from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import add_to, inline, load, shift, store, total
from fedweave.engine.kernels.machine import Doubles, Floats, Kernel, Real, Words, real


@inline
def _exponentials(out: Floats, x: Floats, width: int) -> tuple[int, float]:
    """Write `exp(x - max(x))`. Returns the first largest entry's place, and the sum."""
    best = 0
    for j in range(1, width):
        if x[j] > x[best]:
            best = j
    summed = 0.0
    for j in range(0, width, LANES):
        store(out, j, width - j, exp(load(x, j, width - j) - x[best]))
        summed += total(load(out, j, width - j))
    return best, summed


@Kernel
def cross_entropy(
    step: Floats,
    logits: Floats,
    rows: int,
    width: int,
    labels: Words,
    order: Words,
    factor: Real,
    result: Doubles,
    tallies: int,
    tally: Words,
) -> None:
    """Add the loss to `result[0]` and the right answers to `result[1]`; `step` is `factor` times the gradient.

    With `tallies`, also add each class's right answers and rows to its pair in `tally`.
    """
    for row in range(rows):
        x, out, label = shift(logits, row * width), shift(step, row * width), labels[order[row]]
        if not 0 <= label < width:  # labels were checked, but their memory is the caller's
            result[0], label = np.nan, 0
        best, summed = _exponentials(out, x, width)
        loss = math.log(summed) + (x[best] - x[label])
        result[0] += loss
        result[1] += best == label and loss == loss
        if tallies:
            tally[2 * label] += best == label and loss == loss
            tally[2 * label + 1] += 1
        for j in range(0, width, LANES):
            store(out, j, width - j, load(out, j, width - j) * (real(factor) / summed))
        out[label] -= real(factor)


@cache
def softmax_kernels(log: bool) -> tuple[Kernel, Kernel]:
    def softmax(out: Floats, rows: int, width: int, x: Floats) -> None:
        for row in range(rows):
            values, result = shift(x, row * width), shift(out, row * width)
            best, summed = _exponentials(result, values, width)
            for j in range(0, width, LANES):
                if log:
                    store(result, j, width - j, load(values, j, width - j) - values[best] - math.log(summed))
                else:
                    store(result, j, width - j, load(result, j, width - j) / summed)

    def softmax_back(x_step: Floats, rows: int, width: int, out: Floats, out_step: Floats) -> None:
        for first in range(0, rows * width, width):
            summed = 0.0
            for j in range(0, width, LANES):
                step = load(out_step, first + j, width - j)
                summed += total(step if log else step * load(out, first + j, width - j))
            for j in range(0, width, LANES):
                step, value = load(out_step, first + j, width - j), load(out, first + j, width - j)
                add_to(x_step, first + j, width - j, step - exp(value) * summed if log else value * (step - summed))

    return Kernel(softmax), Kernel(softmax_back)
