"""What all parties to a secure sum agree on beforehand."""

import math
from functools import cached_property
from itertools import combinations
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedweave.core.settings import Settings
from fedweave.privacy.secure.wire import digest

LEAST_BATCH, MOST_HOLDERS = 3, 7

_LEAST_SIGMA = 4  # from here on, a sum of discrete Gaussians costs no more than one does, to within 1e-67 a value
_HEADROOM = 10  # deviations of the sum's noise

PublicKey = Annotated[str, Field(pattern="^[0-9a-f]{128}$")]


def check_threshold(holders: int, threshold: int) -> None:
    if not holders / 2 < threshold <= holders:
        raise ValueError(
            f"the threshold must be over half of the {holders} key holders and at most all, not {threshold}"
        )


class Terms(Settings):
    """Every upload is signed over their digest, so no two parties can be made to work on different ones."""

    run: str
    """A random name that no other run has."""
    purpose: str
    length: int = Field(ge=1)
    bound: float = Field(gt=0)
    """Of the size of a single value."""
    least: int = Field(ge=LEAST_BATCH)
    most: int
    """The clients in one sum."""
    holders: tuple[PublicKey, ...] = Field(min_length=2, max_length=MOST_HOLDERS)
    threshold: int
    server: PublicKey
    deviation: float = Field(default=0.0, ge=0)
    """Of the noise that `honest` clients add up to."""
    honest: int = Field(default=1, ge=1)
    turns: int | None = None
    """The most uploads that a client makes."""

    @model_validator(mode="after")
    def _sound(self) -> Self:
        check_threshold(len(self.holders), self.threshold)
        if len(set(self.holders)) < len(self.holders):
            raise ValueError("each key holder needs keys of its own")
        if not self.honest <= self.least <= self.most:
            raise ValueError(f"expected honest ≤ least ≤ most, not {self.honest}, {self.least} and {self.most}")
        if self.scale < 1:
            raise ValueError(f"{self.most:,} values of up to {self.bound:g}, with their noise, do not fit in 32 bits")
        if self.deviation and self.sigma < _LEAST_SIGMA:
            raise ValueError(
                f"a client's share of the noise is {self.sigma:.2g} units of the 32-bit sum, and the guarantee needs "
                f"{_LEAST_SIGMA}; use more noise, a smaller batch or central noise"
            )
        return self

    @cached_property
    def digest(self) -> bytes:
        return digest(self.to_bytes())

    @cached_property
    def scale(self) -> int:
        """What values are multiplied by before they are cut to integers."""
        noise = self.deviation * math.sqrt(self.most / self.honest)
        return math.floor((2**31 - 1) / (self.most * self.bound + _HEADROOM * noise))

    @property
    def sigma(self) -> float:
        """Of one client's noise, in integers."""
        return self.deviation * self.scale / math.sqrt(self.honest)

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        """The sets of holders that share a mask. Any `threshold` holders are in all, and any fewer miss one."""
        return list(combinations(range(len(self.holders)), len(self.holders) - self.threshold + 1))

    def groups_of(self, holder: int) -> list[int]:
        return [at for at, group in enumerate(self.groups) if holder in group]

    def key_of(self, holder: int) -> bytes:
        return bytes.fromhex(self.holders[holder])

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()
