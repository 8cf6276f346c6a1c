"""Finding synthetic data that reproduces an update."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.optim.adam import adam

from fedweave.core.replay import Replay, Replayer, Synthetic, Turn
from fedweave.core.settings import Settings

_PATIENCE, _LEAST_GAIN = 20, 0.01


class Target(NamedTuple):
    """An update to invert."""

    update: Tensor
    turn: Turn
    guess: Synthetic
    iterations: int
    now: Turn | None = None
    """A turn to replay on the fitted data. Of targets that are fitted together, all have one or none has."""


class Fit(NamedTuple):
    data: Synthetic
    residual: float
    """The distance between the replayed and the real update, over the real one's length."""
    replayed: Tensor
    now: Tensor | None


class Fitting(Settings):
    """Adam on inputs and targets, until training on them gives the update."""

    rows: int = Field(default=8, ge=1, le=100_000, description="Synthetic rows, or the client's own number if fewer.")
    lr: float = Field(default=0.1, gt=0, description="Adam's rate, in deviations of the inputs.")
    distance: Literal["l2", "l1"] = Field(default="l2", description="What the fit minimises. The paper uses `l1`.")
    gradients: int = Field(
        default=2, ge=1, le=1000, description="Gradients per replayed turn. Steps between them reuse the last one."
    )
    keep: float = Field(default=1.0, gt=0, le=1, description="Match only this share of the update, its largest values.")
    smoothness: float = Field(
        default=0.0, ge=0, description="For images, the weight of the mean difference between neighbouring pixels."
    )
    tolerance: float = Field(default=0.1, ge=0, lt=1, description="Stop once the relative residual is below this.")

    def fit(self, targets: Sequence[Target], replay: Replay, seed: int) -> list[Fit]:
        """Batches depend on the targets alone, and are shared among the cores."""
        fits: dict[int, Fit] = {}

        def fit_batch(lane: int, batch: list[int]) -> None:
            fits.update(zip(batch, self._fit_together([targets[at] for at in batch], replay, lane), strict=True))

        with replay.session(seed) as cores:
            cores.share(fit_batch, _batches(targets, replay.together))
        return [fits[at] for at in range(len(targets))]

    def _fit_together(self, targets: list[Target], replay: Replay, lane: int) -> list[Fit]:
        replayer = replay.prepare([target.turn for target in targets], self.gradients, lane)
        with torch.enable_grad():
            x, y, residuals, replayed = self._descend(targets, replayer, replay)
        turns = [target.now for target in targets if target.now]
        now = replay.prepare(turns, self.gradients, lane)(x, y).detach() if turns else [None] * len(targets)
        return [
            Fit(Synthetic(x[at].clone(), y[at].clone()), residual, replayed[at], now[at])
            for at, residual in enumerate(residuals.tolist())
        ]

    def _descend(self, targets: list[Target], replayer: Replayer, replay: Replay) -> list[Tensor]:
        """Each target's best inputs, targets, residual and replayed update."""
        x, y = torch.stack([each.guess.x for each in targets]), torch.stack([each.guess.y for each in targets])
        goal = torch.stack([target.update for target in targets])
        weights = self._weights(goal, replay.sparse)
        best = [x.clone(), y.clone(), torch.full((len(goal),), torch.inf, dtype=goal.dtype), torch.zeros_like(goal)]
        mark, active, optimizer = best[2].clone(), torch.ones(len(goal), dtype=torch.bool), _Adam([x, y], self.lr)
        for iteration in range(1, targets[0].iterations + 1):
            replayed = replayer(x.requires_grad_(), y.requires_grad_())
            residuals = self._lengths((replayed - goal) * weights)
            with torch.no_grad():
                for at in (active & (residuals < best[2])).nonzero().flatten().tolist():
                    for kept, new in zip(best, (x, y, residuals, replayed), strict=True):
                        kept[at] = new[at]
            active &= (best[2] >= self.tolerance) & residuals.isfinite()
            if iteration % _PATIENCE == 0:
                active, mark = active & (best[2] < (1 - _LEAST_GAIN) * mark), best[2].clone()
            if iteration == targets[0].iterations or not active.any():
                break
            objective = residuals.sum()
            if self.smoothness and x.ndim == 5:
                objective = objective + self.smoothness * len(x) * sum(x.diff(dim=at).abs().mean() for at in (3, 4))
            slopes = torch.autograd.grad(objective, (x, y), materialize_grads=True)
            with torch.no_grad():
                optimizer.step(slopes)
                replay.confine(x, y)
        return best

    def _weights(self, goal: Tensor, sparse: bool) -> Tensor:
        """What each value's error is multiplied by: the mask, over the masked update's length."""
        sizes, mask = goal.abs(), torch.ones(len(goal), 1, dtype=torch.bool)
        if self.keep < 1:
            mask = sizes >= sizes.topk(max(round(self.keep * goal.shape[1]), 1), sorted=False).values.amin(1, True)
        if sparse:
            mask = mask & (sizes > 0)
        return mask / self._lengths(goal * mask)[:, None]

    def _lengths(self, rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, 1 if self.distance == "l1" else 2, 1)


class _Adam:
    """torch's Adam without `torch.optim.Optimizer`, whose first use takes about a second to import its compiler."""

    def __init__(self, values: list[Tensor], lr: float) -> None:
        self._values, self._lr = values, lr
        self._moments = [[torch.zeros_like(value) for value in values] for _ in range(2)]
        self._steps = [torch.zeros(()) for _ in values]

    def step(self, slopes: Sequence[Tensor]) -> None:
        first, second = self._moments
        options = {"amsgrad": False, "maximize": False, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
        adam(self._values, list(slopes), first, second, [], self._steps, foreach=False, lr=self._lr, **options)  # type: ignore[arg-type]


def _batches(targets: Sequence[Target], most: int) -> list[list[int]]:
    """The longest come first, so that the cores finish together."""

    def shape(at: int) -> tuple[int, ...]:
        return -targets[at].iterations, -len(targets[at].guess.x)

    alike = [list(group) for _, group in groupby(sorted(range(len(targets)), key=shape), shape)]
    return [group[first : first + most] for group in alike for first in range(0, len(group), most)]
