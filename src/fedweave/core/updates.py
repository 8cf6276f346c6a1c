"""The clients' updates for one server step."""

import copy
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedweave.core.flat import HOST, Snapshot
from fedweave.core.linalg import gram_matrices, row_products, weighted_rows
from fedweave.core.replay import Replay, Turn
from fedweave.core.settings import Part

PerRow = Tensor | np.ndarray | Sequence[float]

# Beyond this ratio of the terms' lengths to their sum's, float32 would lose digits that matter.
_SAFE_CANCELLATION = 100.0


@dataclass(frozen=True)
class Context:
    """Where a batch of updates came from."""

    current: Snapshot
    starts: Sequence[Snapshot]
    """The model that each row's client started from."""
    version: int = 0
    versions: Sequence[int] = ()
    """The version that each row's client was sent."""
    sizes: Sequence[int] = ()
    """Each row's client's training rows."""
    in_use: Container[int] = ()
    """The versions from which updates are still to come, this batch included."""
    seed: int = 0
    replay: Replay | None = None
    """For stages that declare `Need.REPLAY`."""

    def turn(self, row: int) -> Turn:
        """For the replay, which runs on the host."""
        return Turn(self.starts[row].to(HOST), self.versions[row], self.sizes[row])


class Course(NamedTuple):
    """The run that a batch of updates belongs to."""

    population: np.ndarray
    """All clients that have data, in order."""
    progress: float = 0.0
    """The share of the rounds that is over."""
    local_lr: float | None = None
    steps: int = 0
    """That the model has taken so far."""


class Updates:
    """One row per client: the weights it started from minus the weights it ended with.

    Args:
        matrix: clients by trainable parameters. float64 stays float64; all else becomes float32.
        weights: one per row, in any unit. They are stored as shares that sum to 1. Default: equal.
        groups: the layers, as consecutive slices that cover the columns. Default: one group.
        scale: multiplies every rule's direction.
        clients, losses, steps, staleness: one per row.
        effective_steps: the plain SGD steps that each row amounts to. Default: `steps`.
        validation: for each row, its loss on held-out rows before and after training.
        course: for stages that follow a population over a run. Default: these clients are all, at the start.
        context: for stages that compare a row's starting model with the current one.
    """

    def __init__(
        self,
        matrix: Tensor | np.ndarray | Sequence[Sequence[float]],
        weights: PerRow | None = None,
        *,
        groups: Sequence[slice] | None = None,
        scale: float = 1.0,
        clients: PerRow | None = None,
        losses: PerRow | None = None,
        steps: PerRow | None = None,
        effective_steps: PerRow | None = None,
        staleness: PerRow | None = None,
        validation: Tensor | np.ndarray | Sequence[Sequence[float]] | None = None,
        course: Course | None = None,
        context: Context | None = None,
    ) -> None:
        self._matrix = _as_matrix(matrix)
        self._summed_with: Tensor | None = None
        self._grams: list[np.ndarray] | None = None
        rows, self.width = self._matrix.shape
        self.groups = _checked_groups(groups, self.width)
        self.scale = _checked_scale(scale)
        self.weights = self._first_weights = _shares(np.ones(rows) if weights is None else weights, rows)
        self.clients = _column("clients", range(rows) if clients is None else clients, rows).long()
        self.staleness = _column("staleness", np.zeros(rows) if staleness is None else staleness, rows).long()
        self.losses = None if losses is None else _column("losses", losses, rows)
        self.steps = None if steps is None else _column("steps", steps, rows)
        self.effective_steps = self.steps if effective_steps is None else _column("steps", effective_steps, rows)
        self.validation = None if validation is None else _column("validation", validation, rows, 2)
        self.course = course or Course(np.unique(self.clients.numpy()))
        self.compensated = torch.zeros(rows, dtype=torch.bool)
        """Rows that a stage has turned into estimates of a fresh update, which no schedule discounts."""
        self._context = context
        self.notes: dict[str, float] = {}
        """Figures that parts want in this round's history."""

    @classmethod
    def from_sum(cls, total: Tensor, weights: PerRow, summed_with: PerRow, **columns: Any) -> Self:
        """Updates of which only `total`, the sum of the rows times `summed_with`, is known."""
        rows = len(summed_with)
        mean = total / float(_column("weights", summed_with, rows).sum())
        updates = cls(mean.expand(rows, -1), weights, **columns)
        updates._summed_with = _shares(summed_with, rows)
        return updates

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def matrix(self) -> Tensor:
        if self._summed_with is not None:
            raise ValueError("only the sum of the updates was kept; a part that reads rows must declare Need.ROWS")
        return self._matrix

    @property
    def emphasis(self) -> np.ndarray:
        """The weights had all rows begun equal: what stages and discounts made of them, without the sizes."""
        factors = torch.where(self.weights > 0, self.weights / self._first_weights.clamp(min=1e-300), 0).numpy()
        return factors / factors.sum()

    @property
    def places(self) -> np.ndarray:
        """Where each row's client stands in `course.population`."""
        return self.course.population.searchsorted(self.clients.numpy())

    def losses_for(self, part: Part) -> np.ndarray:
        """Raises unless every row that counts has a finite loss."""
        if self.losses is None:
            raise ValueError(f"{part.title} needs each client's loss; pass Updates(..., losses=...)")
        if (bad := ~self.losses.isfinite() & (self.weights > 0)).any():
            raise ValueError(
                f"{part.title} needs finite losses, but those of clients {self.clients[bad].tolist()} are not"
            )
        return self.losses.nan_to_num(0, 0, 0).numpy()

    @property
    def lateness(self) -> Tensor:
        """The staleness that is left to deal with, which is none for a compensated row."""
        return self.staleness * ~self.compensated

    @property
    def context(self) -> Context:
        if self._context is None or len(self._context.starts) != len(self):
            raise ValueError("this needs Updates(context=Context(current, starts)), with a start for every row")
        return self._context

    def replace(
        self,
        *,
        matrix: Tensor | None = None,
        weights: PerRow | None = None,
        scale: float | None = None,
        compensated: PerRow | None = None,
    ) -> Self:
        """The same clients with other rows, weights or scale, or with more rows marked as compensated."""
        changed = copy.copy(self)
        if compensated is not None:
            changed.compensated = self.compensated | _column("compensated", compensated, len(self)).bool()
        if matrix is not None:
            if matrix.shape != self.matrix.shape:
                raise ValueError(
                    f"the new matrix must have shape {tuple(self.matrix.shape)}, not {tuple(matrix.shape)}"
                )
            changed._matrix, changed._grams = _as_matrix(matrix), None
        if weights is not None:
            changed.weights = _shares(weights, len(self))
        if scale is not None:
            changed.scale = _checked_scale(scale)
        return changed

    def discounted(self, factors: PerRow) -> Self:
        """As if each row were multiplied by its factor: the mean shrinks, and does not make up for the loss."""
        weights = self.weights * _column("factors", factors, len(self))
        return self.replace(weights=weights, scale=self.scale * float(weights.sum()))

    def from_starts(self, stepped: Tensor, reach: float = 1.0) -> Tensor:
        """Where the step from the current weights to `stepped` leads if it begins at the rows' own starting weights.

        With `reach`, it begins only that share of the way to them.
        """
        current, shares = self.context.current.weights, dict[Snapshot, float]()
        for start, share in zip(self.context.starts, (self.weights * ~self.compensated).tolist(), strict=True):
            shares[start] = shares.get(start, 0.0) + share
        for start, share in shares.items():
            stepped = stepped.add(start.weights - current, alpha=reach * share)
        return stepped

    def without_weightless(self) -> Self:
        """These updates without the rows of weight zero."""
        keep = self.weights > 0
        if keep.all():
            return self
        changed = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(changed, name, value[keep])
        changed._context = None  # it lists the rows that were there before
        changed._grams = self._grams and [gram[np.ix_(keep.numpy(), keep.numpy())] for gram in self._grams]
        return changed

    def mean(self) -> Tensor:
        """The weighted mean of the rows, before `scale`."""
        if self._summed_with is None:
            return self.combine(self.weights.numpy())
        if not torch.allclose(self.weights, self._summed_with, rtol=1e-9, atol=0):
            raise ValueError("the rows were summed with other weights; a stage that sets them must declare Need.ROWS")
        return self._matrix[0]

    def grams(self) -> list[np.ndarray]:
        """Per group, the rows' inner products in float64. Their sum is the whole model's Gram matrix."""
        if self._grams is None:
            self._grams = self._finite(gram_matrices(self.matrix, self.groups))
        return self._grams

    def gram(self) -> np.ndarray:
        """The rows' inner products over the whole model, in float64."""
        return np.sum(self.grams(), axis=0)

    def lengths(self) -> np.ndarray:
        """The rows' L2 norms, in float64."""
        return np.sqrt(row_products(self.matrix, self.groups, self.matrix[0])[1].sum(0))

    def products(self, vector: Tensor) -> list[np.ndarray]:
        """Per group, the inner products of `vector` with each row and, last, with itself, in float64.

        Ask for these before `grams`, and one pass over the matrix gives both.
        """
        if vector.shape != self.matrix.shape[1:]:
            raise ValueError(f"expected a vector of {self.matrix.shape[1]} values, not shape {tuple(vector.shape)}")
        bordered = self._finite(gram_matrices(self.matrix, self.groups, vector.detach()))
        self._grams = [gram[:-1, :-1] for gram in bordered]
        return [gram[-1] for gram in bordered]

    def combine(self, coefficients: np.ndarray) -> Tensor:
        """The sum of the rows times `coefficients`: one per row, or one such list per group."""
        own_type = np.float64 if self.matrix.dtype == torch.float64 else np.float32
        per_group = list(np.broadcast_to(np.asarray(coefficients, np.float64), (len(self.groups), len(self))))
        for at, factors in enumerate(per_group):
            if not self._cancels(factors, at):
                per_group[at] = factors.astype(own_type)
        return weighted_rows(self.matrix, self.groups, per_group)

    def _cancels(self, factors: np.ndarray, group: int) -> bool:
        if np.abs(factors).max() > np.finfo(np.float32).max:
            return True
        if self._grams is None:
            return False
        gram = self._grams[group]
        return (np.abs(factors) @ np.sqrt(gram.diagonal())) ** 2 > _SAFE_CANCELLATION**2 * (factors @ gram @ factors)

    def _finite(self, grams: list[np.ndarray]) -> list[np.ndarray]:
        bad = ~np.isfinite(sum(gram.diagonal() for gram in grams))
        if bad[: len(self)].any():
            raise ValueError(f"the updates of clients {self.clients[bad[: len(self)]].tolist()} are not finite")
        if bad.any():
            raise ValueError("the vector to compare the updates with is not finite")
        return grams


def _as_matrix(values: Any) -> Tensor:
    matrix = torch.as_tensor(values).detach()
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"updates must be a matrix of clients by parameters, not of shape {tuple(matrix.shape)}")
    return matrix if matrix.dtype == torch.float64 else matrix.float()


def _column(name: str, values: Any, rows: int, *pair: int) -> Tensor:
    column = torch.as_tensor(values, dtype=torch.float64).detach().cpu()
    if column.shape != (rows, *pair):
        held = "a pair" if pair else "one value"
        raise ValueError(f"{name} must hold {held} for each of {rows} rows, not shape {tuple(column.shape)}")
    return column


def _shares(values: PerRow, rows: int) -> Tensor:
    weights = _column("weights", values, rows)
    if not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
        raise ValueError(f"weights must be finite, not negative and not all zero, but are {weights.numpy()}")
    return weights / weights.sum()


def _checked_scale(scale: float) -> float:
    if not 0 <= scale < math.inf:
        raise ValueError(f"scale must be finite and not negative, but is {scale}")
    return float(scale)


def _checked_groups(groups: Sequence[slice] | None, width: int) -> tuple[slice, ...]:
    if groups is None:
        return (slice(0, width),)
    edges = [0, *(group.indices(width)[1] for group in groups)]
    spans = list(pairwise(edges))
    consecutive = all(a < b and group.indices(width) == (a, b, 1) for group, (a, b) in zip(groups, spans, strict=True))
    if not consecutive or edges[-1] != width:
        raise ValueError(f"groups must be consecutive slices that cover all {width} columns, but are {list(groups)}")
    return tuple(slice(*span) for span in spans)
