"""Dense layers, which read and update their weights in place, in torch's own layout."""

import math

import numpy as np
from torch.nn import functional as F

from fedweave.engine.compiled.assembly import per_row
from fedweave.engine.compiled.builder import Builder, Parameter, Value, plain
from fedweave.engine.compiled.layers.product import each_row, fixed, product
from fedweave.engine.compiled.layers.registry import lowers
from fedweave.engine.kernels.products import dot_rows
from fedweave.engine.kernels.vectors import add_rows


@lowers(F.linear)
def linear(builder: Builder, input: Value, weight: Parameter, bias: Parameter | None = None) -> Value:
    width, depth = weight.shape
    positions = math.prod(input.shape[:-1])
    x, bias = builder.arrange(input.buffer, input.index), builder.or_filled(bias, width)
    out, rows = builder.buffer(positions * width, x, weight, bias), per_row(positions)
    inputs = x.values.part(0, builder.capacity * positions * depth)
    builder.run(
        dot_rows, out=out.values, rows=rows, width=width, x=inputs, weight=weight.values, bias=bias.values, depth=depth
    )

    @builder.on_backward(out)
    def _() -> None:
        step, units = builder.step(out), fixed(np.arange(width))
        out_rows = each_row(builder, out.size, np.arange(positions) * width)
        if x.learns:  # first, since the update below may overwrite the weights
            x_rows = each_row(builder, x.size, np.arange(positions) * depth)
            product(builder, (builder.step(x), x_rows), (step, out_rows, units), (weight.values, depth), depth)
        if weight.step:
            weight_rows = fixed(np.arange(width) * depth)
            product(builder, (weight.step, weight_rows), (step, units, out_rows), (inputs, depth), depth)
        if bias.step:
            builder.run(add_rows, out=bias.step, width=width, x=step, rows=rows)

    return plain(out, (*input.shape[:-1], width))
