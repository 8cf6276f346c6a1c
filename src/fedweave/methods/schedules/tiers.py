"""Asynchronous tiers, after FedAT: Chai et al., arXiv 2010.05958."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from fedweave.core.messages import Task
from fedweave.core.schedule import Roster, Schedule
from fedweave.core.stored import storable
from fedweave.core.updates import Updates
from fedweave.methods.schedules.sync import draw_cohort

_SORTING_PASSES = 20


@storable
@dataclass(frozen=True)
class _Tier:
    members: np.ndarray
    tasks: range = range(0)
    """The numbers of its current cohort's tasks."""
    model: Tensor | None = None
    rounds: int = 0


class Tiers(Schedule):
    """Clients of like speed run synchronous rounds together, and the global model is a mix of the tiers' models."""

    kind = "tiers"
    refills = True
    tiers: int = Field(default=2, ge=1, le=100, description="At most this many; clients of one speed share a tier.")
    cohort: int = Field(default=100, ge=1, description="Clients per round of each tier, or all of its members.")
    weighting: Literal["reversed", "size"] = Field(
        default="reversed",
        description="`reversed` weighs the slowest tier by the fastest's rounds, and so on; `size` by its members.",
    )

    @property
    def most_updates(self) -> int:
        return self.cohort

    def select(self, roster: Roster, state: list[_Tier] | None) -> tuple[list[int], list[_Tier]]:
        tiers, chosen, random = list(state or _sorted_into(self.tiers, roster)), list[int](), None
        for at, tier in enumerate(tiers):
            if not any(number in roster.in_flight or number in roster.buffered for number in tier.tasks):
                random, first = random or roster.random(), roster.dispatched + len(chosen)
                chosen += draw_cohort(tier.members, self.cohort, random)
                tiers[at] = replace(tier, tasks=range(first, roster.dispatched + len(chosen)))
        return chosen, tiers

    def ready(self, roster: Roster, state: list[_Tier]) -> bool:
        return bool(self.batch(roster, state))

    def batch(self, roster: Roster, state: list[_Tier]) -> list[Task]:
        finished = (tier for tier in state if not any(number in roster.in_flight for number in tier.tasks))
        arrived = ([roster.buffered[n] for n in tier.tasks if n in roster.buffered] for tier in finished)
        return next(filter(None, arrived), [])

    def merge(self, updates: Updates, stepped: Tensor, state: list[_Tier]) -> tuple[Tensor, list[_Tier]]:
        tiers, client, model = list(state), int(updates.clients[0]), updates.from_starts(stepped)
        at = next(at for at, tier in enumerate(tiers) if _holds(tier.members, client))
        tiers[at] = replace(tiers[at], model=model, rounds=tiers[at].rounds + 1)
        reported = [tier for tier in tiers if tier.model is not None]
        by_size = self.weighting == "size"
        shares = [len(tier.members) for tier in reported] if by_size else [tier.rounds for tier in reversed(reported)]
        mixed = model.clone()
        for tier, share in zip(reported, shares, strict=True):
            assert tier.model is not None
            mixed.add_(tier.model - model, alpha=share / sum(shares))  # what no tier changed stays exactly as it is
        return mixed, tiers


def _holds(members: np.ndarray, client: int) -> bool:
    return bool(members.take(members.searchsorted(client), mode="clip") == client)


def _sorted_into(count: int, roster: Roster) -> list[_Tier]:
    """Fastest first, by k-means on the logarithm of slowness, so that a few stragglers get a tier of their own."""
    paces = np.log(roster.slowness[roster.clients])
    centres = np.unique(np.linspace(paces.min(), paces.max(), count))
    for _ in range(_SORTING_PASSES):
        nearest = np.searchsorted((centres[1:] + centres[:-1]) / 2, paces)
        sizes = np.bincount(nearest)
        centres = np.bincount(nearest, paces)[sizes > 0] / sizes[sizes > 0]
    return [_Tier(roster.clients[nearest == tier]) for tier in np.flatnonzero(sizes)]
