"""The settings that tuning tries. Every method gets as many, in the same pattern around its own defaults."""

from fedweave.core.settings import Part
from fedweave.methods.method import Method

_LOCAL_SPAN, _SERVER_SPAN = 10.0, 3.0


def candidates(starts: list[Method], count: int, has_server: bool) -> list[Method]:
    """`count` in all, but at least the starts themselves."""
    if count and not all(any(rates_of(method).values()) for method in starts):
        raise ValueError("tuning changes learning rates, so a method's local program or server must have an `lr`")
    turns = (divmod(at, len(starts)) for at in range(max(count, len(starts))))
    return [_varied(starts[which], number + 1, has_server) for number, which in turns]


def _varied(method: Method, number: int, has_server: bool) -> Method:
    """Halton's sequence fills the square of the two rates' logarithms evenly, starting from its middle."""
    changes = {"local": _scaled(method.local, _LOCAL_SPAN ** (2 * _halton(number, 2) - 1))}
    if has_server and number > 3:  # the local rate matters more, so the first tries go to it alone
        changes["server"] = _scaled(method.pipeline().server, _SERVER_SPAN ** (2 * _halton(number - 3, 3) - 1))
    return method.model_copy(update=changes)


def rates_of(method: Method) -> dict[str, float | None]:
    return {"local_lr": getattr(method.local, "lr", None), "server_lr": getattr(method.pipeline().server, "lr", None)}


def _scaled(part: Part, factor: float) -> Part:
    rate = getattr(part, "lr", None)
    return part.model_copy(update={"lr": float(f"{rate * factor:.3g}")}) if rate and factor != 1 else part


def _halton(number: int, base: int) -> float:
    return (number % base + _halton(number // base, base)) / base if number else 0.0
