"""Replaying turns with autograd."""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from fedweave.core.flat import FlatView, copy_model
from fedweave.core.randomness import borrowed_globals, global_state
from fedweave.core.replay import Replay, Replayer, Synthetic, Turn
from fedweave.engine.job import Job
from fedweave.engine.replay.recipe import Recipe, recipe_of
from fedweave.engine.replay.space import Space

_BATCH_VALUES = 1 << 19  # beyond this many weights, a batch of turns leaves the cache and gains nothing
_LARGEST_BATCH = 16
_RECIPES_KEPT = 4096

Named = dict[str, Tensor]
Objective = Callable[[Named, Named, Tensor, Tensor], Tensor]


class ModelReplay(Replay):
    """Raises a `ValueError`, with the reason, for a job whose training cannot be differentiated."""

    def __init__(self, job: Job) -> None:
        self._job, self._models = job, dict[int, nn.Module]()
        self._recipe = lru_cache(_RECIPES_KEPT)(partial(recipe_of, job.pipeline.local))
        self._fewest_rows = 2 if any(isinstance(module, _NormBase) for module in job.model.modules()) else 1
        upload, size = job.pipeline.upload, job.view.size
        self.drifts, self.sparse = job.train.drifts, bool(upload and upload.values_sent(size) < size)
        self.together = 1
        with borrowed_globals(), torch.enable_grad():
            try:
                self._space = Space(job, self._model(0)(job.train.two_rows()[1]))
                before = global_state()
                self._rehearse(1)
            except Exception as error:
                cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
                raise ValueError(f"gradient inversion cannot replay this training: {cause}") from error
            self.is_random = global_state() != before
            self.together = self._best_batch()

    def noise(self, rows: int, random: np.random.Generator) -> Synthetic:
        return self._space.noise(max(rows, self._fewest_rows), random)

    def confine(self, x: Tensor, y: Tensor) -> None:
        self._space.confine(x, y)

    def decode(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._space.decode(x, y)

    def prepare(self, turns: Sequence[Turn], gradients: int, lane: int = 0) -> Replayer:
        model = self._model(lane)

        def objective(parameters: Named, buffers: Named, x: Tensor, y: Tensor) -> Tensor:
            inputs, targets = self.decode(x, y)
            return self._space.loss(functional_call(model, (parameters, buffers), inputs), targets).reshape(())

        recipes = [self._recipe(turn.version, turn.rows, gradients) for turn in turns]
        types = [parameter.dtype for parameter in self._job.view.parameters(model)]
        return _Unrolled(objective, self._job.view, types, turns, recipes)

    def _model(self, lane: int) -> nn.Module:
        """A copy for each thread, without dropout, but with normalisation as in training."""
        if lane not in self._models:
            self._models[lane] = model = copy_model(self._job.model, share_frozen=True)
            model.train()
            for module in model.modules():
                module.training &= isinstance(module, _NormBase)
        return self._models[lane]

    def _rehearse(self, count: int) -> None:
        job, made = self._job, self.noise(2, np.random.default_rng(0))
        x, y = (torch.stack([values] * count).requires_grad_() for values in (made.x, made.y))
        with sdpa_kernel(SDPBackend.MATH):
            updates = self.prepare([Turn(job.view.read(job.model), 0, 2)] * count, 1)(x, y)
        if torch.autograd.grad(updates.sum(), x, allow_unused=True)[0] is None:
            raise ValueError("the model's output is not a differentiable function of its input")

    def _best_batch(self) -> int:
        """Batching pays where calls cost more than arithmetic. Batched convolutions are slower on a CPU."""
        count = min(_BATCH_VALUES // self._job.view.size, _LARGEST_BATCH)
        slower = any(isinstance(module, _ConvNd | nn.RNNBase) for module in self._job.model.modules())
        if count < 2 or slower or self.is_random:
            return 1
        try:
            with warnings.catch_warnings(action="error"):
                self._rehearse(2)
        except (RuntimeError, ValueError, Warning):  # a branch on values, or an operation with no batched form
            return 1
        return count


class _Unrolled(Replayer):
    """Every tensor has a leading axis over the turns."""

    def __init__(
        self,
        objective: Objective,
        view: FlatView,
        types: list[torch.dtype],
        turns: Sequence[Turn],
        recipes: list[Recipe],
    ) -> None:
        self._objective, self._view, self._types = objective, view, types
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
        filled = (torch.zeros_like(p) if g is None else g for g, p in zip(found, point.values(), strict=True))
        flat = torch.cat([gradient.reshape(len(x), -1) for gradient in filled], 1).to(self._start.dtype)
        return flat, [gradient is not None for gradient in found]
