"""Recipes, evaluated with autograd."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedweave.core.replay import Replayer, Turn
from fedweave.engine.job import Job
from fedweave.engine.replay.recipe import Recipe

Named = dict[str, Tensor]
Objective = Callable[[Named, Named, Tensor, Tensor], Tensor]
"""The loss, from parameters, buffers, inputs and targets."""


class Unrolled(Replayer):
    """Every tensor has a leading axis over the turns."""

    def __init__(self, objective: Objective, job: Job, turns: Sequence[Turn], recipes: list[Recipe]) -> None:
        self._objective, self._view, self._hooks, view = objective, job.view, job.gradient_hooks, job.view
        self._types = [parameter.dtype for parameter in view.parameters(job.model)]
        self._start = torch.stack([turn.start.weights for turn in turns])
        self._buffers = {name: torch.stack([turn.start.buffers[name] for turn in turns]) for name in view.buffer_names}
        gradients = max(len(recipe.points) for recipe in recipes)
        table = np.zeros((len(turns), gradients + 1, gradients + 1))
        table[:, :, 0] = 1  # a turn with fewer steps takes spare gradients at its start, and uses none of them
        for row, (points, update) in zip(table, recipes, strict=True):
            row[: len(points), : len(update)], row[-1, : len(update)] = points, update
        self._table = torch.from_numpy(table).to(self._start.dtype)
        self._first = self._split(self._start * self._table[:, 0, :1])

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        gradients: list[Tensor] = []
        with torch.enable_grad():
            for step in range(self._table.shape[1] - 1):
                point = self._split(self._sum(self._table[:, step], gradients)) if step else self._first
                gradient, reached = self._gradient(point, x, y)
                gradients.append(gradient)
            update = self._sum(self._table[:, -1], gradients)
            for slot, used in zip(self._view.slots, reached, strict=True):
                if not used:  # weight decay leaves an unused parameter alone
                    update[:, slot.span] = 0
        return update

    def _sum(self, coefficients: Tensor, gradients: list[Tensor]) -> Tensor:
        total = gradients[0] * coefficients[:, 1:2]
        for at, gradient in enumerate(gradients[1:], 2):
            total = total.addcmul(gradient, coefficients[:, at : at + 1])
        return total.addcmul(self._start, coefficients[:, :1]) if coefficients[:, 0].any() else total

    def _split(self, weights: Tensor) -> Named:
        """For a single turn, without the leading axis."""
        pieces = weights.split([slot.shape.numel() for slot in self._view.slots], 1)
        lead = weights.shape[:1] if len(weights) > 1 else ()
        return {
            slot.name: piece.reshape((*lead, *slot.shape)).to(dtype).requires_grad_()
            for slot, piece, dtype in zip(self._view.slots, pieces, self._types, strict=True)
        }

    def _gradient(self, point: Named, x: Tensor, y: Tensor) -> tuple[Tensor, list[bool]]:
        buffers = {name: values.clone() for name, values in self._buffers.items()}  # the model may write to them
        if len(x) > 1:
            loss = torch.vmap(self._objective)(point, buffers, x, y).sum()
        else:
            loss = self._objective(point, {name: values[0] for name, values in buffers.items()}, x[0], y[0])
        found = torch.autograd.grad(loss, list(point.values()), create_graph=x.requires_grad, allow_unused=True)
        filled = map(_as_applied, found, point.values(), self._hooks, strict=True)
        flat = torch.cat([gradient.reshape(len(x), -1) for gradient in filled], 1).to(self._start.dtype)
        return flat, [gradient is not None for gradient in found]


def _as_applied(gradient: Tensor | None, parameter: Tensor, hooks: list[Callable[[Tensor], Tensor | None]]) -> Tensor:
    if gradient is None:
        return torch.zeros_like(parameter)
    for hook in hooks:
        gradient = gradient if (changed := hook(gradient)) is None else changed
    return gradient
