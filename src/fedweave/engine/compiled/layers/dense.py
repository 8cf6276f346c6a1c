"""Dense layers and embeddings, which update their weights in place, in torch's own layout; and matrix products."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from fedweave.engine.compiled.assembly import Argument, per_row
from fedweave.engine.compiled.builder import Builder, Parameter, Value, plain, require
from fedweave.engine.compiled.layers.product import Many, each_row, fixed, prepared, product, zeros_unless
from fedweave.engine.compiled.layers.registry import Operands, lowers
from fedweave.engine.kernels import tokens
from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.products import dot_rows

_MANY_ROWS = 128  # in a batch of several passes, from which it pays to rearrange the weights first


@lowers(F.linear, operands=Operands.LAST_AXIS)
def linear(builder: Builder, input: Value, weight: Parameter, bias: Parameter | None = None) -> Value:
    width, depth = weight.shape
    positions = math.prod(input.shape[:-1])
    x, bias = builder.arrange(input.buffer, input.index), builder.or_filled(bias, width)
    out, rows = builder.buffer(positions * width, x, weight, bias), per_row(positions)
    inputs = x.values.part(0, builder.capacity * positions * depth)
    x_rows, out_rows = (each_row(builder, positions * size, np.arange(positions) * size) for size in (depth, width))
    # Dot products need no turned weights, but each ends in a sum across its lanes.
    uses = builder.batch * positions
    if width >= LANES and uses > depth // 2:
        factors = (inputs, x_rows, fixed(np.arange(depth))), prepared(builder, weight, turned=True)
        product(builder, (out.values, out_rows), *factors, width, bias.values)
    else:
        sizes: dict[str, Argument] = {"rows": rows, "width": width, "depth": depth}
        builder.run(dot_rows, out=out.values, x=inputs, weight=weight.values, bias=bias.values, **sizes)

    @builder.on_backward(out)
    def _() -> None:
        step, units = builder.step(out), fixed(np.arange(width))
        if x.learns:  # first, since the update below may overwrite the weights
            x_step, adds = builder.step_to_fill(x)
            is_reused = uses > _MANY_ROWS and builder.capacity < builder.batch
            factors = (step, out_rows, units), prepared(builder, weight, False) if is_reused else (weight.values, depth)
            product(builder, (x_step, x_rows), *factors, depth, zeros_unless(adds, depth))
        if weight.step:
            weight_rows = fixed(np.arange(width) * depth)
            product(
                builder,
                (builder.product_step(weight.step, positions), weight_rows),
                (step, units, out_rows),
                (inputs, depth),
                depth,
            )
        if bias.step:
            builder.add_rows(bias.step, step, positions)

    return plain(out, (*input.shape[:-1], width))


@lowers(torch.matmul, torch.Tensor.matmul, torch.bmm, torch.Tensor.bmm, operands=Operands.ROWS)
def matmul(builder: Builder, input: Value, other: Value) -> Value:
    require(min(len(input.shape), len(other.shape)) > 1, "it multiplies a matrix across the batch")
    stack, (height, depth), width = (
        np.broadcast_shapes(input.shape[:-2], other.shape[:-2]),
        input.shape[-2:],
        other.shape[-1],
    )
    left_index, right_index = (np.broadcast_to(each.index, (*stack, *each.shape[-2:])) for each in (input, other))
    left, right = builder.arrange(input.buffer, left_index), builder.arrange(other.buffer, right_index)
    out, count = builder.buffer(math.prod(stack) * height * width, left, right), per_row(math.prod(stack))
    turned = builder.arrange(other.buffer, right_index.swapaxes(-1, -2)) if left.learns else right

    def multiply(into: Any, a: Any, b: Any, rows: int, inner: int, columns: int, across: bool = False) -> None:
        """`into = a @ b`, of these sizes. With `across`, `a` is stored transposed."""
        (values, adds), down, along = into, np.arange(rows), np.arange(inner)
        factor = (a, fixed(down), fixed(along * rows)) if across else (a, fixed(down * inner), fixed(along))
        many, start = Many(count, rows * columns, rows * inner, inner * columns), zeros_unless(adds, columns)
        product(builder, (values, fixed(down * columns)), factor, (b, columns), columns, start, many)

    multiply((out.values, False), left.values, right.values, height, depth, width)

    @builder.on_backward(out)
    def _() -> None:
        if left.learns:
            multiply(builder.step_to_fill(left), builder.step(out), turned.values, height, width, depth)
        if right.learns:
            multiply(builder.step_to_fill(right), left.values, builder.step(out), depth, height, width, across=True)

    return plain(out, (*stack, height, width))


@lowers(F.embedding, operands=Operands.ANY_AXIS)
def embedding(
    builder: Builder,
    input: Value,
    weight: Parameter,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    require(max_norm is None and not scale_grad_by_freq, "its embedding has max_norm or scale_grad_by_freq")
    require(input.buffer is builder.tokens, "it computes the ids that it embeds")
    assert builder.token_limits is not None
    (entries, width), ids = weight.shape, builder.arrange(input.buffer, input.index)
    np.minimum.at(builder.token_limits, input.index[input.index >= 0], entries)
    out = builder.buffer(ids.size * width, weight)
    run = partial(builder.run, count=per_row(ids.size), tokens=ids.values, entries=entries, width=width)
    run(tokens.look_up, out=out.values, table=weight.values)

    @builder.on_backward(out)
    def _() -> None:
        assert weight.step
        padding = -1 if padding_idx is None else padding_idx % entries
        run(
            tokens.look_up_back,
            out=builder.step(out),
            table=weight.step,
            padding=padding,
            sums=builder.scratch(weight.step.size),
        )

    return plain(out, (*input.shape, width))
