"""Federated learning for clients that differ in data, domain and speed.

The public names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedweave.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(f"module 'fedweave' has no attribute {name!r}")
    public = import_module("fedweave.public")
    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module 'fedweave' has no attribute {name!r}")
    return getattr(public, name)


def __dir__() -> list[str]:
    return list(import_module("fedweave.public").__all__)
