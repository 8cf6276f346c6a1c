"""Activations, dropout, and arithmetic between tensors and numbers."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from fedweave.engine.compiled.assembly import Operand, per_row
from fedweave.engine.compiled.builder import Builder, Value, plain, require
from fedweave.engine.compiled.layers.registry import lowers
from fedweave.engine.kernels import activations, vectors
from fedweave.engine.kernels.activations import Formula, activation_kernels
from fedweave.engine.kernels.machine import Register

DROPOUTS = {F.dropout: None, F.dropout2d: 1}
"""For each kind, how many of a row's leading axes get draws of their own."""


def _spellings(*names: str) -> list[Any]:
    """Every function and method of these names, in place or not."""
    found = (
        getattr(home, name + end, None) for name in names for home in (F, torch, torch.Tensor) for end in ("", "_")
    )
    return [function for function in found if function is not None]


def _activate(builder: Builder, input: Value, formula: Formula, a: float = 0.0, b: float = 0.0) -> Value:
    whole = builder.whole(input)
    x = whole.buffer
    out, (forward, backward) = builder.buffer(x.size, x), activation_kernels(formula)
    shared: dict[str, Any] = {"size": per_row(x.size), "x": x.values, "a": float(a), "b": float(b)}
    builder.run(forward, out=out.values, **shared)

    @builder.on_backward(out)
    def _() -> None:
        builder.run(backward, x_step=builder.step(x), out_step=builder.step(out), **shared)

    return Value(out, whole.index)


def _without_settings(
    formula: Formula, a: float, b: float, builder: Builder, input: Value, inplace: bool = False
) -> Value:
    return _activate(builder, input, formula, a, b)


for _name in ("sigmoid", "tanh", "silu", "mish", "hardswish", "hardsigmoid"):
    lowers(*_spellings(_name))(partial(_without_settings, getattr(activations, _name), 0, 0))
relu = lowers(*_spellings("relu"))(partial(_without_settings, activations.relu, 0, 0))
lowers(F.relu6)(partial(_without_settings, activations.hardtanh, 0, 6))
lowers(*_spellings("selu"))(partial(_without_settings, activations.elu, 1.6732632423543772, 1.0507009873554805))
lowers(*_spellings("neg"))(partial(_without_settings, activations.affine, -1, 0))


@lowers(*_spellings("leaky_relu"))
def leaky_relu(builder: Builder, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return _activate(builder, input, activations.leaky_relu, negative_slope)


@lowers(*_spellings("hardtanh"))
def hardtanh(builder: Builder, input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Value:
    return _activate(builder, input, activations.hardtanh, min_val, max_val)


@lowers(*_spellings("elu"))
def elu(builder: Builder, input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    return _activate(builder, input, activations.elu, alpha, 1.0)


@lowers(F.softplus)
def softplus(builder: Builder, input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return _activate(builder, input, activations.softplus, beta, threshold)


@lowers(F.gelu)
def gelu(builder: Builder, input: Value, approximate: str = "none") -> Value:
    return _activate(builder, input, activations.gelu_tanh if approximate == "tanh" else activations.gelu)


@lowers(*_spellings("add"))
def add(builder: Builder, input: Value, other: Value | float, *, alpha: float = 1) -> Value:
    if not isinstance(other, Value):
        return _activate(builder, input, activations.affine, 1, alpha * other)
    first = _broadcast(builder, input, other)
    x, y = first.buffer, builder.like(other, first)
    out, size = builder.buffer(x.size, x, y), per_row(x.size)
    builder.run(vectors.blend, out=out.values, size=size, a=1.0, x=x.values, b=float(alpha), y=y.values)

    @builder.on_backward(out)
    def _() -> None:
        for term, factor in ((x, 1.0), (y, float(alpha))):
            if term.learns:
                step = builder.step(term)
                builder.run(vectors.blend, out=step, size=size, a=1.0, x=step, b=factor, y=builder.step(out))

    return Value(out, first.index)


@lowers(*_spellings("sub"))
def subtract(builder: Builder, input: Value, other: Value | float, *, alpha: float = 1) -> Value:
    return add(builder, input, other, alpha=-alpha)


@lowers(*_spellings("mul"))
def multiply(builder: Builder, input: Value, other: Value | float) -> Value:
    if not isinstance(other, Value):
        return _activate(builder, input, activations.affine, other)
    first = _broadcast(builder, input, other)
    x, y = first.buffer, builder.like(other, first)
    out, size = builder.buffer(x.size, x, y), per_row(x.size)
    builder.run(vectors.clear, out=out.values, size=size)
    builder.run(vectors.add_product, out=out.values, size=size, x=x.values, y=y.values)

    @builder.on_backward(out)
    def _() -> None:
        for term, partner in ((x, y), (y, x)):
            if term.learns:
                builder.run(
                    vectors.add_product, out=builder.step(term), size=size, x=builder.step(out), y=partner.values
                )

    return Value(out, first.index)


@lowers(*_spellings("div"))
def divide(builder: Builder, input: Value, other: float) -> Value:
    require(isinstance(other, int | float), "it divides by a tensor")
    return multiply(builder, input, 1 / other)


def _broadcast(builder: Builder, x: Value, other: Value) -> Value:
    require(len(x.shape) == len(other.shape), "it broadcasts across the batch")
    return builder.whole(Value(x.buffer, np.broadcast_to(x.index, np.broadcast_shapes(x.shape, other.shape))))


def _dropout(axes: int | None, builder: Builder, input: Value, p: float, training: bool, inplace: bool) -> Value:
    require(p < 1, "its dropout drops everything")
    require(axes is None or len(input.shape) == 3, "a 2-D layer is given something other than a batch of images")
    x = builder.whole(input)
    drawn = x.shape[:axes]
    buffer = builder.buffer(math.prod(drawn))
    mask = Value(buffer, x.index) if axes is None else plain(buffer, (*drawn, 1, 1))
    seed, layer = Operand(Register.SEED), len(builder.masks)
    builder.run(vectors.draw_mask, out=buffer.values, size=per_row(buffer.size), seed=seed, layer=layer, keep=1.0 - p)
    builder.masks.append(mask)
    return multiply(builder, x, mask)


for _function, _axes in DROPOUTS.items():
    lowers(_function)(partial(_dropout, _axes))
