"""For apps that already run on Flower.

The names load on first use, since partitions need no `flwr`.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedweave.flower.partitions import load_partitions
    from fedweave.flower.strategy import Strategy

__all__ = ["Strategy", "load_partitions"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fedweave.flower' has no attribute {name!r}")
    if name == "Strategy" and not find_spec("flwr"):
        raise ModuleNotFoundError('the strategy needs Flower; in fedweave\'s folder, run pip install ".[flower]"')
    return getattr(import_module(".strategy" if name == "Strategy" else ".partitions", __name__), name)
