"""Which torch functions the compiled path knows."""

from collections.abc import Callable
from typing import Any, TypeVar

from fedweave.engine.compiled.builder import Value

Layer = Callable[..., Value]
"""Takes a `Builder`, then the torch function's own arguments, with tensors replaced by values and parameters."""

LAYERS: dict[Any, Layer] = {}

_Layer = TypeVar("_Layer", bound=Layer)


def lowers(*functions: Any) -> Callable[[_Layer], _Layer]:
    def register(layer: _Layer) -> _Layer:
        LAYERS.update(dict.fromkeys(functions, layer))
        return layer

    return register


def pair(value: Any) -> tuple[int, int]:
    """A size given as torch allows: one number, or one for each axis."""
    sizes = [value] if isinstance(value, int) else list(value)
    return sizes[0], sizes[-1]
