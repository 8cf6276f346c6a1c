"""What a run can promise."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Guarantee:
    secure: bool
    """Whether the updates passed through secure sums."""
    unit: str | None = None
    """What the noise protects: a `client` or a `record`. Without noise, all from here on is `None`."""
    epsilon: float | None = None
    """Spent so far, by the client or site that has spent most. It means nothing for a `reproducible` run."""
    delta: float | None = None
    budget: float | None = None
    clip: float | None = None
    noise: str | None = None
    noise_multiplier: float | None = None
    """Of sites, the least."""
    accounting: str | None = None
    neighbours: str | None = None
    sampling_rate: float | None = None
    max_participations: int | None = None
    reproducible: bool = False
    of_cluster: bool = False
    """Whether the model has also learnt from other clusters, whose data has only their own guarantees."""

    @property
    def private_epsilon(self) -> float | None:
        return None if self.reproducible else self.epsilon

    def mechanism(self) -> str:
        if not self.unit:
            return "secure aggregation, with no noise"
        rate, cap = self.sampling_rate, self.max_participations
        turns = (
            f"a secret {100 * rate:.3g}% of the clients a round"
            if rate
            else f"at most {cap:,} turn{'s' * (cap != 1)} each"
        )
        turns = "all clients in every round" if rate == 1 else turns
        noise = f"{self.noise} noise of {'at least ' * (self.unit == 'record')}{self.noise_multiplier:g} times the clip"
        return f"{noise} of {self.clip:g}{' in secure sums' * self.secure}, {turns}"

    def summary(self) -> dict[str, Any]:
        figures = {key: getattr(self, key) for key in ("delta", "noise_multiplier")}
        return figures | {"mechanism": self.mechanism(), "privacy": str(self)}

    def __str__(self) -> str:
        if self.epsilon is None:
            return "The server saw only sums of updates. That is not differential privacy, so no epsilon bounds them."
        spent = f"epsilon {math.ceil(round(self.epsilon * 1000, 6)) / 1000:g} at delta {self.delta:g}"
        if self.reproducible:
            return f"NOT PRIVATE: the noise follows from the seed. With secret noise, it would have {spent}."
        whose = f"each {self.unit}" + " of this cluster, and of no other" * self.of_cluster
        return (
            f"The model has {spent} for {whose} (neighbours: {self.neighbours}). The test figures, the "
            "history and the table of clients are the run's own evaluation, and lie outside that."
        )
