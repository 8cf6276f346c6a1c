"""Elementwise functions. Each formula maps `(x, a, b)` to its value and its slope, and passes NaN on."""

from collections.abc import Callable
from functools import cache

from fedweave.engine.kernels.lanes import Lanes, if_above, inline, load, power_of_two, put, spread, store
from fedweave.engine.kernels.machine import Floats, Kernel, Real, my_vectors, real

Formula = Callable[[Lanes, float, float], tuple[Lanes, Lanes]]

_ROUNDER = 1.5 * 2.0**23  # adding this and taking it away rounds a float32 to a whole number


@inline
def _clamp(x: Lanes, low: float, high: float) -> Lanes:
    return if_above(low, x, low, if_above(x, high, high, x))


@inline
def _magnitude(x: Lanes) -> Lanes:
    return if_above(0, x, 0 - x, x)


@inline
def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """`(p, r)` with `exp(x) = p * (1 + r)`, where `p` is a power of two. Numba's `exp` does not vectorise."""
    x = _clamp(x, -87.0, 88.0)
    whole = (x * 1.4426950408889634 + _ROUNDER) - _ROUNDER
    r = x - whole * 0.693359375 + whole * 2.1219444005469057e-4  # ln 2 in two parts, the first exact
    series = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    return power_of_two(whole), r + r * r * series


@inline
def exp(x: Lanes) -> Lanes:
    power, rest = _exp_parts(x)
    return power + power * rest


@inline
def _expm1(x: Lanes) -> Lanes:
    power, rest = _exp_parts(x)
    return (power - 1) + power * rest


@inline
def affine(x: Lanes, factor: float, offset: float) -> tuple[Lanes, Lanes]:
    return x * factor + offset, spread(factor)


@inline
def relu(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    return if_above(0, x, 0, x), if_above(x, 0, 1, 0)


@inline
def leaky_relu(x: Lanes, slope: float, b: float) -> tuple[Lanes, Lanes]:
    return if_above(x, 0, x, x * slope), if_above(x, 0, 1, slope)


@inline
def hardtanh(x: Lanes, low: float, high: float) -> tuple[Lanes, Lanes]:
    return _clamp(x, low, high), if_above(x, low, if_above(high, x, 1, 0), 0)


@inline
def hardsigmoid(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    value, slope = hardtanh(x, -3.0, 3.0)
    return (value + 3) / 6, slope / 6


@inline
def hardswish(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    gate, slope = hardsigmoid(x, a, b)
    return x * gate, gate + x * slope


@inline
def elu(x: Lanes, alpha: float, factor: float) -> tuple[Lanes, Lanes]:
    return factor * if_above(x, 0, x, alpha * _expm1(x)), factor * if_above(x, 0, 1, alpha * exp(x))


@inline
def sigmoid(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    value = 1 / (1 + exp(0 - x))
    return value, value * (1 - value)


@inline
def silu(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    gate, slope = sigmoid(x, a, b)
    return x * gate, gate + x * slope


@inline
def tanh(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    grown = _expm1(2 * _clamp(x, -20.0, 20.0))
    value = grown / (grown + 2)
    return value, 1 - value * value


@inline
def softplus(x: Lanes, beta: float, threshold: float) -> tuple[Lanes, Lanes]:
    z = x * beta
    small = exp(0 - _magnitude(z))
    s = small / (2 + small)  # log(1 + small) = 2 atanh(s), and s is at most 1/3
    q = s * s
    log = 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * (1 / 11 + q * (1 / 13)))))))
    value = (if_above(z, 0, z, 0) + log) / beta
    return if_above(z, threshold, x, value), if_above(z, threshold, 1, sigmoid(z, 0.0, 0.0)[0])


@inline
def mish(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    soft, soft_slope = softplus(x, 1.0, 20.0)
    gate, gate_slope = tanh(soft, a, b)
    return x * gate, gate + x * gate_slope * soft_slope


@inline
def gelu(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    bell = exp(-0.5 * x * x)
    t = 1 / (1 + 0.3275911 * 0.7071067811865476 * _magnitude(x))  # Abramowitz and Stegun 7.1.26, good to 1.5e-7
    tail = (
        0.5 * bell * t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    )
    gate = if_above(x, 0, 1 - tail, tail)
    return x * gate, gate + x * bell * 0.3989422804014327


@inline
def gelu_tanh(x: Lanes, a: float, b: float) -> tuple[Lanes, Lanes]:
    gate, slope = sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x), a, b)
    return x * gate, gate + x * slope * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)


@cache
def activation_kernels(formula: Formula) -> tuple[Kernel, Kernel]:
    def activate(out: Floats, size: int, x: Floats, a: Real, b: Real, share: int) -> None:
        for at in my_vectors(share, size):
            store(out, at, size - at, formula(load(x, at, size - at), real(a), real(b))[0])

    def activate_back(
        x_step: Floats, size: int, x: Floats, a: Real, b: Real, out_step: Floats, adds: int, share: int
    ) -> None:
        for at in my_vectors(share, size):
            slope = formula(load(x, at, size - at), real(a), real(b))[1]
            put(x_step, at, size - at, slope * load(out_step, at, size - at), adds)

    return Kernel(activate), Kernel(activate_back)
