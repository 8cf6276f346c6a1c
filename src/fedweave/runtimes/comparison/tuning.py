"""The settings that tuning tries. Every method gets as many, in the same pattern around its own defaults."""

from fedweave.core.settings import Part
from fedweave.methods.method import Method

_LOCAL_SPAN, _SERVER_SPAN = 10.0, 3.0


def candidates(method: Method, count: int, has_server: bool) -> list[Method]:
    """Halton's sequence fills the square of the two rates' logarithms evenly, starting from its middle."""
    local, server, found = method.local, method.pipeline().server, []
    if not any(rates_of(method).values()):
        raise ValueError(f"tuning changes learning rates, and neither {local.title} nor {server.title} has an `lr`")
    for number in range(1, count + 1):
        changes = {"local": _scaled(local, _LOCAL_SPAN ** (2 * _halton(number, 2) - 1))}
        if has_server and number > 3:  # the local rate matters more, so the first tries go to it alone
            changes["server"] = _scaled(server, _SERVER_SPAN ** (2 * _halton(number - 3, 3) - 1))
        found.append(method.model_copy(update=changes))
    return found


def rates_of(method: Method) -> dict[str, float | None]:
    return {"local_lr": getattr(method.local, "lr", None), "server_lr": getattr(method.pipeline().server, "lr", None)}


def _scaled(part: Part, factor: float) -> Part:
    rate = getattr(part, "lr", None)
    return part.model_copy(update={"lr": float(f"{rate * factor:.3g}")}) if rate and factor != 1 else part


def _halton(number: int, base: int) -> float:
    return (number % base + _halton(number // base, base)) / base if number else 0.0
