"""Bounding each client's pull."""

from typing import Any

import torch
from pydantic import Field

from fedweave.core.parts import Stage
from fedweave.core.updates import Updates


class Clip(Stage):
    """Shortens updates that are longer than `norm`. It adds no noise, and gives no privacy."""

    kind = "clip"
    norm: float = Field(default=1.0, gt=0, description="The greatest L2 length of an update, over all its tensors.")

    def __call__(self, updates: Updates, state: Any = None) -> tuple[Updates, Any]:
        lengths = torch.linalg.vector_norm(updates.matrix, dim=1, keepdim=True, dtype=torch.float64)
        factors = (self.norm / lengths).clamp(max=1).to(updates.matrix.dtype)
        return updates.replace(matrix=updates.matrix * factors), state
