"""The product that depthwise convolutions are made of, where each channel meets only itself."""

from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import load, spread, store
from fedweave.engine.kernels.machine import Floats, Indices, Kernel

_BLOCK = 128  # terms whose factors stay in cache while every row uses them


@Kernel
def channelwise(
    out: Floats,
    out_rows: Indices,
    rows: int,
    width: int,
    left: Floats,
    left_rows: Indices,
    left_taps: Indices,
    right: Floats,
    right_rows: Indices,
    right_taps: Indices,
    depth: int,
    bias: Floats,
    fresh: int,
) -> None:
    """`out[out_rows[i] + j] += Σ_k left[left_rows[i] + left_taps[k] + j] * right[right_rows[i] + right_taps[k] + j]`.

    With `fresh`, each row starts from `bias` instead of from its old values.
    """
    for first in range(0, depth, _BLOCK):
        for i in range(rows):
            for j in range(0, width, LANES):
                count, products = width - j, spread(0)
                for k in range(first, min(first + _BLOCK, depth)):
                    factor = load(left, left_rows[i] + left_taps[k] + j, count)
                    products += factor * load(right, right_rows[i] + right_taps[k] + j, count)
                old = load(bias, j, count) if fresh and not first else load(out, out_rows[i] + j, count)
                store(out, out_rows[i] + j, count, old + products)
