"""Token ids, which buffers hold as floats, and the rows of a table that they choose."""

import math

from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import add_to, load, spread, store
from fedweave.engine.kernels.machine import Floats, Kernel, Words

MOST_TOKENS = 1 << 24
"""A float holds every id below this exactly."""


@Kernel
def read_tokens(out: Floats, rows: int, size: int, tokens: Words, order: Words) -> None:
    for row in range(rows):
        for at in range(size):
            out[row * size + at] = tokens[order[row] * size + at]


@Kernel
def look_up(out: Floats, count: int, tokens: Floats, table: Floats, entries: int, width: int) -> None:
    for at in range(count):
        token = int(tokens[at])
        is_known = 0 <= token < entries  # ids were checked, but their memory is the caller's
        for j in range(0, width, LANES):
            values = load(table, token * width + j, width - j) if is_known else spread(math.nan)
            store(out, at * width + j, width - j, values)


@Kernel
def look_up_back(
    out: Floats, count: int, tokens: Floats, table: Floats, entries: int, width: int, padding: int, sums: Floats
) -> None:
    """Here `out` and `table` are steps. A token's small ones meet first in `sums`, which begins and ends at zero."""
    for is_summed in range(2):
        for at in range(count):
            token = int(tokens[at])
            for j in range(0, width if 0 <= token < entries and token != padding else 0, LANES):
                if is_summed:
                    add_to(table, token * width + j, width - j, load(sums, token * width + j, width - j))
                    store(sums, token * width + j, width - j, spread(0))
                else:
                    add_to(sums, token * width + j, width - j, load(out, at * width + j, width - j))
