"""Giving a direction the length of the mean update."""

import numpy as np
import torch
from torch import Tensor

_ROUNDING = 1e-6  # relative to the longest update


def as_long_as_mean(direction: Tensor, gram: np.ndarray, shares: np.ndarray) -> Tensor:
    """A direction that is only what rounding left of cancelling updates becomes zero, rather than grow."""
    length = float(torch.linalg.vector_norm(direction, dtype=torch.float64))
    if length <= _ROUNDING * gram.diagonal().max() ** 0.5:
        return torch.zeros_like(direction)
    return direction * (max(float(shares @ gram @ shares), 0.0) ** 0.5 / length)
