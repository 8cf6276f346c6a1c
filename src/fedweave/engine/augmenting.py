"""Applying an augmentation to a client's batches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedweave.core.randomness import generator
from fedweave.core.workspace import Batch
from fedweave.engine.rows import Rows, TensorRows

Augmentation = Callable[[Tensor, np.random.Generator], Tensor]

_BLOCK_ROWS = 128  # a call on a single small batch would cost a small model more than its training


def augmented(augment: Augmentation, x: Tensor, random: np.random.Generator) -> Tensor:
    """Kernels read the result by address, so it must have the input's form."""
    shape, dtype, changed = x.shape, x.dtype, augment(x, random)
    if not (isinstance(changed, Tensor) and changed.shape == shape and changed.dtype == dtype):
        found = f"{changed.dtype} {tuple(changed.shape)}" if isinstance(changed, Tensor) else type(changed).__name__
        raise ValueError(f"it must return a tensor like its input, {dtype} {tuple(shape)}, not {found}")
    return changed.detach().contiguous()


class Augmenter:
    """Holds one block of an epoch's augmented rows, so a batch that is used twice is the same both times."""

    def __init__(self, augment: Augmentation, settle: Callable[[], None], by_row: bool) -> None:
        """With `by_row`, no row can affect another."""
        self._augment, self._settle, self._by_row = augment, settle, by_row
        self._order: np.ndarray | None = None
        self._first, self._places = 0, np.arange(0, dtype=np.int64)
        self._block: TensorRows

    def locate(self, rows: Rows, order: np.ndarray, batch: Batch, seed: int) -> tuple[Rows, np.ndarray]:
        at = batch.first - self._first
        if order is not self._order or not 0 <= at <= len(self._places) - batch.size:
            self._settle()  # queued operations may still read the last block
            x, y = rows.take(order[batch.first :][: max(_BLOCK_ROWS // batch.size, 1) * batch.size])
            random = generator(seed, "augment", batch.epoch, batch.first)
            parts = [augmented(self._augment, part, random) for part in (x.split(1) if self._by_row else [x])]
            self._block, self._places = TensorRows(torch.cat(parts) if parts[1:] else parts[0], y), np.arange(len(y))
            self._order, self._first, at = order, batch.first, 0
        return self._block, self._places[at : at + batch.size]
