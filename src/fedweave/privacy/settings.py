"""What a user asks of privacy."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedweave.core.settings import Settings
from fedweave.privacy.secure.terms import LEAST_BATCH, MOST_HOLDERS, check_threshold

Noise = Literal["central", "tree", "distributed"]

_OF_NOISE = ("delta", "noise", "max_participations", "reproducible")
_OF_SECURE_SUMS = ("key_holders", "threshold", "min_batch", "honest", "clamp", "max_rows")


class Privacy(Settings):
    """Differential privacy for whole clients, secure aggregation, or both."""

    epsilon: float | None = Field(
        default=None, ge=0.01, le=1e4, description="The budget. Without `noise_multiplier`, the noise is fitted to it."
    )
    delta: float | None = Field(
        default=None, gt=0, lt=1, description="Required with noise. Keep it well under 1 over the number of clients."
    )
    clip: float | None = Field(
        default=None, ge=1e-12, le=1e6, description="The greatest L2 length of an update. Required with noise."
    )
    noise_multiplier: float | None = Field(
        default=None, ge=1e-6, le=1e6, description="The deviation of a sum's noise, over `clip`."
    )
    noise: Noise | None = Field(
        default=None, description="`central`, `tree` or `distributed`. Default: distributed if `secure`, else central."
    )
    max_participations: int | None = Field(
        default=None, ge=1, le=10**9, description="The most steps that a client takes part in. Default: as few as do."
    )
    reproducible: bool = Field(default=False, description="Draw the noise from the seed. The run is then not private.")
    secure: bool = Field(default=False, description="Let the server see only sums of updates.")
    key_holders: int = Field(default=4, ge=2, le=MOST_HOLDERS, description="The parties that remove the masks.")
    threshold: int | None = Field(default=None, description="How many of them must answer. Default: just over half.")
    min_batch: int | None = Field(
        default=None,
        ge=LEAST_BATCH,
        description="The fewest updates in a sum. Default: the buffer; half the cohort, or all if it adds noise.",
    )
    honest: int | None = Field(
        default=None, ge=1, description="The clients of a sum that are trusted to add noise. Default: `min_batch`."
    )
    clamp: float = Field(default=8.0, gt=0, le=1e6, description="Without `clip`, the greatest size of a single value.")
    max_rows: int | None = Field(
        default=None, ge=1, description="Without noise, the most rows that count. Default: a power of 2 that fits all."
    )

    @property
    def is_differential(self) -> bool:
        return self.epsilon is not None or self.noise_multiplier is not None

    @property
    def kind_of_noise(self) -> Noise | None:
        return self.noise or ("distributed" if self.secure else "central") if self.is_differential else None

    @property
    def quorum(self) -> int:
        return self.key_holders // 2 + 1 if self.threshold is None else self.threshold

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.secure or self.is_differential):
            raise ValueError("privacy needs an epsilon or a noise_multiplier, or secure = true")
        if self.is_differential and (missing := [key for key in ("clip", "delta") if getattr(self, key) is None]):
            raise ValueError(f"differential privacy needs {' and '.join(missing)}, as in clip = 1.0, delta = 1e-5")
        self._refuse(not self.is_differential, _OF_NOISE, "without an epsilon or a noise_multiplier")
        self._refuse(not self.secure, _OF_SECURE_SUMS, "without secure = true")
        self._refuse(self.is_differential, ("max_rows",), "with noise, under which all clients weigh the same")
        self._refuse(self.clip is not None, ("clamp",), "with clip, which already bounds every value")
        self._refuse(self.kind_of_noise != "distributed", ("honest",), "without distributed noise")
        if self.noise == "distributed" and not self.secure:
            raise ValueError("a client's share of distributed noise hides it only in a secure sum; set secure = true")
        check_threshold(self.key_holders, self.quorum)
        return self

    def _refuse(self, is_so: bool, keys: tuple[str, ...], reason: str) -> None:
        if is_so and (given := [key for key in keys if getattr(self, key) != Privacy.model_fields[key].default]):
            raise ValueError(f"{given[0]} does not apply {reason}")
