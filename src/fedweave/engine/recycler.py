"""Reusing large blocks of memory, which the operating system would otherwise clear anew every round."""

import threading
import weakref

import numpy as np
import torch


class Recycler:
    """Lends arrays, and takes one's memory back only when no array or tensor refers to it any more."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._blocks: list[tuple[torch.Tensor, weakref.ref[np.ndarray]]] = []
        self._lock = threading.Lock()

    def take(self, size: int) -> np.ndarray:
        """`size` uninitialised values."""
        with self._lock:
            free = next((at for at, (_, loan) in enumerate(self._blocks) if loan() is None), None)
            block = None if free is None else self._blocks.pop(free)[0]
            if block is None or len(block) < size:
                del block
                block = torch.empty(size, dtype=self._dtype)
            array = block.numpy()  # NumPy's views all keep this one array alive
            self._blocks.append((block, weakref.ref(array)))
        return array[:size]
