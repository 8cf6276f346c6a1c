"""The share of clients that a step moves against."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fedweave.core.linalg import row_products
from fedweave.core.updates import Updates

LAYER_COLUMN = "conflict_layer_"

_RIGHT_ANGLE = 1e-4  # several rules aim for a cosine of exactly zero, which rounding leaves on either side


def conflict(updates: Updates, step: Tensor, layers: Sequence[str]) -> dict[str, float]:
    """Over the whole model and per layer, the share of rows at an obtuse angle to `step`, which is old minus new."""
    products, squares = row_products(updates.matrix, updates.groups, step)
    lengths = np.array([float(step[group].norm()) ** 2 for group in updates.groups])[:, None]
    products, squares, lengths = (np.vstack([each.sum(0), each]) for each in (products, squares, lengths))
    shares = (products < -_RIGHT_ANGLE * np.sqrt(squares * lengths)).mean(1)
    return dict(zip(["conflict", *(LAYER_COLUMN + name for name in layers)], shares.tolist(), strict=True))
