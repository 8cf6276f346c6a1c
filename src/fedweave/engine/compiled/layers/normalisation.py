"""Group normalisation and softmax."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from fedweave.engine.compiled.assembly import Argument, per_row
from fedweave.engine.compiled.builder import Buffer, Builder, Parameter, Value, require
from fedweave.engine.compiled.layers.registry import lowers
from fedweave.engine.kernels import group_norm as kernels
from fedweave.engine.kernels.softmax import softmax_kernels
from fedweave.engine.kernels.vectors import scale


def _with_axis_last(builder: Builder, input: Value, axis: int) -> tuple[Buffer, np.ndarray]:
    moved = np.moveaxis(input.index, axis, -1)
    x = builder.arrange(input.buffer, moved)
    return x, np.moveaxis(np.arange(x.size).reshape(moved.shape), -1, axis)


@lowers(F.group_norm)
def group_norm(
    builder: Builder,
    input: Value,
    num_groups: int,
    weight: Parameter | None = None,
    bias: Parameter | None = None,
    eps: float = 1e-5,
) -> Value:
    (x, index), channels = _with_axis_last(builder, input, 0), input.shape[0]
    weight, bias = builder.or_filled(weight, channels, 1.0), builder.or_filled(bias, channels)
    out, steady_weight = builder.buffer(x.size, x, weight, bias), builder.scratch(channels)
    with builder.writing(builder.prepare):  # backward, the kernel reads the weight while it updates it
        builder.run(scale, out=steady_weight, size=channels, a=1.0, x=weight.values)
    shared: dict[str, Argument] = {
        "rows": per_row(),
        "pixels": math.prod(input.shape[1:]),
        "channels": channels,
        "group": channels // num_groups,
        "x": x.values,
        "stats": builder.buffer(2 * channels).values,
        "weight": steady_weight,
    }
    builder.run(kernels.group_norm, bias=bias.values, epsilon=float(eps), out=out.values, **shared)

    @builder.on_backward(out)
    def _() -> None:
        builder.run(
            kernels.group_norm_back,
            out_step=builder.step(out),
            x_step=builder.step(x),
            weight_step=weight.step or builder.scratch(channels),
            bias_step=bias.step or builder.scratch(channels),
            scratch=builder.scratch(2 * channels),
            **shared,
        )

    return Value(out, index)


def _softmax(
    log: bool, builder: Builder, input: Value, dim: int | None, _stacklevel: int = 3, dtype: Any = None
) -> Value:
    rank = len(input.shape) + 1
    axis = (int(rank not in (1, 3)) if dim is None else dim % rank) - 1
    require(axis >= 0, "it takes a softmax over the batch")
    (x, index), width = _with_axis_last(builder, input, axis), input.shape[axis]
    out, rows = builder.buffer(x.size, x), per_row(x.size // width)
    forward, backward = softmax_kernels(log)
    builder.run(forward, out=out.values, rows=rows, width=width, x=x.values)

    @builder.on_backward(out)
    def _() -> None:
        builder.run(
            backward, x_step=builder.step(x), rows=rows, width=width, out=out.values, out_step=builder.step(out)
        )

    return Value(out, index)


lowers(F.softmax, torch.softmax, torch.Tensor.softmax)(partial(_softmax, False))
lowers(F.log_softmax, torch.log_softmax, torch.Tensor.log_softmax)(partial(_softmax, True))
