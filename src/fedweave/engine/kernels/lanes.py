"""A vector register as a Numba type, with arithmetic. A plain number stands for itself in every lane."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from fedweave.engine.kernels import ir
from fedweave.engine.kernels.ir import LANES, Builder, Value

Lanes = Any
inline = register_jitable(forceinline=True, error_model="numpy")


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_lanes = _LanesType("lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VECTOR)


def _as_vectors(emit: Callable[..., Value]) -> Callable[..., Value]:
    def lower(context: Any, builder: Builder, signature: Any, arguments: list[Value]) -> Value:
        vectors = (
            value if kind == _lanes else ir.splat(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(arguments, signature.args, strict=True)
        )
        return emit(builder, *vectors)

    return lower


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    type_callable(function)(lambda _: lambda x, y: _lanes if _lanes in (x, y) else None)
    lower = _as_vectors(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))
    for kinds in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        lower_builtin(function, *kinds)(lower)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """A number in every lane."""
    return _lanes(number), _as_vectors(lambda _, x: x)


@intrinsic
def if_above(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    """`then` where `x > y`, and `otherwise` elsewhere, NaN included."""
    emit = _as_vectors(lambda builder, x, y, a, b: builder.select(builder.fcmp_ordered(">", x, y), a, b))
    return _lanes(x, y, then, otherwise), emit


@intrinsic
def if_equal(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    emit = _as_vectors(lambda builder, x, y, a, b: builder.select(builder.fcmp_ordered("==", x, y), a, b))
    return _lanes(x, y, then, otherwise), emit


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """For whole exponents from -126 to 127."""

    def emit(builder: Builder, exponent: Value) -> Value:
        # Adding 2²³ leaves the biased exponent in the low bits.
        biased = builder.fadd(exponent, ir.constant(2.0**23 + 127))
        bits = builder.shl(builder.bitcast(biased, ir.INT_VECTOR), llvm.Constant(ir.INT_VECTOR, [23] * LANES))
        return builder.bitcast(bits, ir.VECTOR)

    return _lanes(exponent), _as_vectors(emit)


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes."""
    emit = _as_vectors(lambda builder, x: builder.extract_element(ir.totals(builder, [x])[0], ir.INT32(0)))
    return types.float32(x), emit


@intrinsic
def largest(_: Any, x: Any) -> Any:
    """The largest lane that is not NaN."""
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return types.float32(x), _as_vectors(lambda builder, x: ir.call(builder, name, llvm.FloatType(), x))


@intrinsic
def root(_: Any, x: Any) -> Any:
    return _lanes(x), _as_vectors(lambda builder, x: ir.call(builder, f"llvm.sqrt.v{LANES}f32", ir.VECTOR, x))


@intrinsic
def in_first(_: Any, count: Any, x: Any, otherwise: Any) -> Any:
    """`x` in the first `count` lanes, and `otherwise` in the rest."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: list[Value]) -> Value:
        rest = ir.splat(builder, context.cast(builder, arguments[2], otherwise, types.float32))
        return builder.select(ir.first_lanes(builder, arguments[0]).lanes, arguments[1], rest)

    return _lanes(types.int64, x, otherwise), emit


def _whole_or_masked(builder: Builder, count: Value, access: Callable[[ir.Mask | None], None]) -> None:
    with builder.if_else(builder.icmp_signed(">=", count, ir.WORD(LANES)), likely=True) as (whole, part):
        with whole:
            access(None)
        with part:
            access(ir.first_lanes(builder, count))


@intrinsic
def load(_: Any, floats: Any, at: Any, count: Any) -> Any:
    """The vector at `floats[at]`, of which at most `count` lanes are read; the others are zero."""

    def emit(_: Any, builder: Builder, signature: Any, arguments: list[Value]) -> Value:
        floats, at, count = arguments
        [[result]] = ir.variables(builder, 1, 1)
        _whole_or_masked(builder, count, lambda mask: builder.store(ir.load(builder, floats, at, mask), result))
        return builder.load(result)

    return _lanes(floats, types.int64, types.int64), emit


@intrinsic
def store(_: Any, floats: Any, at: Any, count: Any, value: Any) -> Any:
    """Write at most `count` lanes to `floats[at]`."""

    def emit(_: Any, builder: Builder, signature: Any, arguments: list[Value]) -> None:
        floats, at, count, value = arguments
        _whole_or_masked(builder, count, lambda mask: ir.store(builder, floats, at, value, mask))

    return types.void(floats, types.int64, types.int64, _lanes), emit


@inline
def add_to(floats: Any, at: int, count: int, value: Lanes) -> None:
    store(floats, at, count, load(floats, at, count) + value)


@inline
def put(floats: Any, at: int, count: int, value: Lanes, adds: int) -> None:
    store(floats, at, count, load(floats, at, count) + value if adds else value)


@intrinsic
def shift(_: Any, pointer: Any, by: Any) -> Any:
    """The pointer to `pointer[by]`."""
    return pointer(pointer, types.int64), lambda _, builder, __, arguments: builder.gep(arguments[0], arguments[1:])
