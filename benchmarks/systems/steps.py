"""Times one rule, or a float64 Gram product, on a matrix of updates. Prints one line of JSON."""

import json
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import numpy as np
import torch
from probes import peak_bytes

import fedweave as fw

_SECONDS, _MOST_CALLS = 3.0, 25
_LAYER_SHARES = (0, 0.005, 0.015, 0.05, 0.12, 0.25, 0.45, 0.7, 0.99, 1)


def updates(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Like those of clients with skewed labels: each mixes a few of ten opposed pulls, and has its own noise."""
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    mixes = torch.from_numpy(random.dirichlet([0.1] * 10, rows) - 0.08).to(dtype)
    matrix = torch.empty(rows, columns, dtype=dtype)
    for block in matrix.split(4096, 1):
        block.copy_(mixes @ torch.randn(10, block.shape[1], dtype=dtype) + 0.3 * torch.randn_like(block))
    return matrix.mul_(torch.from_numpy(random.lognormal(-7, 0.5, (rows, 1))).to(dtype))


def typical(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def gram(rows: int, columns: int) -> float:
    """The faster of NumPy and torch, on a matrix that is float64 already, so that no cast is counted."""
    matrix = updates(rows, columns, torch.float64)
    return min(typical(lambda values=values: values @ values.T) for values in (matrix, matrix.numpy()))


def step(kind: str, rows: int, columns: int) -> list[float]:
    """Seconds from float32 updates to a direction, and the rise in peak memory as a share of the matrix."""
    rule, matrix, random = fw.Method(rule=kind).rule, updates(rows, columns, torch.float32), np.random.default_rng(1)
    groups = [slice(*ends) for ends in pairwise(round(share * columns) for share in _LAYER_SHARES)]
    state, sizes, losses = None, random.integers(20, 200, rows), random.gamma(2, size=rows)
    rule(fw.Updates(matrix[:, :100], losses=losses))  # loads the kernel
    before = peak_bytes()

    def call() -> None:
        nonlocal state
        _, state = rule(fw.Updates(matrix, sizes, groups=groups, losses=losses), state)

    return [typical(call), (peak_bytes() - before) / matrix.nbytes]


if __name__ == "__main__":
    name, *shape = sys.argv[1:]
    print(json.dumps(gram(*map(int, shape)) if name == "gram" else step(name, *map(int, shape))))
