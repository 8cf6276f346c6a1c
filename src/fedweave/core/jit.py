"""Compiling with Numba, and keeping the result between runs."""

from collections.abc import Callable
from typing import Any


def compile_cached(function: Callable[..., Any], compiler: Callable[..., Any], *signature: Any, **options: Any) -> Any:
    """`compiler` is `numba.njit` or `numba.cfunc`."""
    try:
        return compiler(*signature, cache=True, **options)(function)
    except RuntimeError, OSError:  # nowhere to write the cache
        return compiler(*signature, **options)(function)
