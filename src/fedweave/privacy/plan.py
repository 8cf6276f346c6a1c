"""The numbers that follow from privacy settings, a schedule and a population."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

from fedweave.privacy.accounting import (
    calibrate,
    capped_rho,
    combined,
    concentrated_epsilon,
    most_within,
    sampled_epsilon,
    tree_rho,
)
from fedweave.privacy.settings import Privacy

_ENDLESS = 2**40


@dataclass(frozen=True)
class NoisePlan:
    """How much noise a run adds to whole clients' updates, and what that buys."""

    privacy: Privacy
    multiplier: float
    rate: float | None
    """Each client's chance to be in a round, under Poisson sampling."""
    cap: int
    """Otherwise, the most releases that a client is in."""
    histogram_ratio: float | None
    """The multiplier of a histogram of losses from the same clients, over `multiplier`."""

    @classmethod
    def of(
        cls, privacy: Privacy, rounds: int, clients: int, turns: int, rate: float | None, histogram_ratio: float | None
    ) -> Self:
        """`turns` is the cap that the schedule needs for these rounds, and `rate` the share that it would sample."""
        assert privacy.delta
        if privacy.delta >= 1 / clients:
            warnings.warn(
                f"a delta of {privacy.delta:g} allows one of {clients:,} clients' data to be published outright; use "
                f"one well under {1 / clients:.1g}",
                stacklevel=2,
            )
        is_sampled = privacy.kind_of_noise == "central" and not (privacy.secure or privacy.max_participations)
        cap, budget = privacy.max_participations or turns, privacy.epsilon
        plan = cls(privacy, privacy.noise_multiplier or 1.0, rate if is_sampled else None, cap, histogram_ratio)
        if budget and not privacy.noise_multiplier:
            multiplier = calibrate(lambda each: replace(plan, multiplier=each).epsilon(rounds, cap), budget)
            return replace(plan, multiplier=multiplier)
        if budget and (first := plan.epsilon(1, 1)) > budget:
            raise ValueError(
                f"one round with a noise_multiplier of {plan.multiplier:g} already spends an epsilon of {first:.3g}, "
                f"and the budget is {budget:g}; leave out the noise_multiplier, and it is fitted"
            )
        return replace(plan, cap=most_within(lambda each: plan.epsilon(rounds, each), budget, cap) or 1)

    @property
    def accounting(self) -> str:
        return "poisson" if self.rate else "tree" if self.privacy.noise == "tree" else "capped"

    @property
    def most_releases(self) -> int:
        return most_within(lambda releases: self.epsilon(releases, self.cap), self.privacy.epsilon, _ENDLESS)

    @property
    def depends_on_rounds(self) -> bool:
        """Whether more rounds would make for other noise, or for another cap on what has already been spent."""
        return bool(self.privacy.epsilon and (self.accounting == "tree" or not self.privacy.noise_multiplier))

    def epsilon(self, releases: int, turns: int) -> float:
        """After so many releases, of which no client was in more than `turns`."""
        multiplier, delta = self.multiplier, self.privacy.delta
        assert delta
        if self.histogram_ratio:
            multiplier = combined(multiplier, self.histogram_ratio * multiplier)
        if self.rate:
            return sampled_epsilon(multiplier, self.rate, releases, delta) if releases else 0.0
        is_tree = self.accounting == "tree"
        return concentrated_epsilon(
            tree_rho(multiplier, turns, releases) if is_tree else capped_rho(multiplier, turns), delta
        )

    def facts(self) -> dict[str, Any]:
        limit = {"sampling_rate": self.rate} if self.rate else {"max_participations": self.cap}
        return {
            "noise": self.privacy.kind_of_noise,
            "noise_multiplier": self.multiplier,
            "accounting": self.accounting,
            "neighbours": "add or remove one client" if self.rate else "zero out one client",
        } | limit
