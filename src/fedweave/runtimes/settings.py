"""A simulation's own settings."""

from pydantic import Field

from fedweave.core.settings import Settings
from fedweave.engine.engine import Path
from fedweave.runtimes.clock import Clock


class RunSettings(Settings):
    """How long a simulation runs, and how it is measured."""

    rounds: int = Field(default=100, ge=1, description="Server steps.")
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**63,
        description="Fixes cohorts, durations, shuffles, dropout and, in a file, split and weights.",
    )
    eval_every: int = Field(default=1, ge=1, description="Evaluate every this many rounds, and after the last.")
    eval_clients: int | None = Field(
        default=None, ge=1, description="Evaluate a fixed sample of this many clients, but all after the last round."
    )
    target_accuracy: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Stop at the first evaluation whose `accuracy`, over all clients, reaches this.",
    )
    tail: float = Field(
        default=0.1, gt=0, le=1, description="The share of test clients, by highest loss, in `test_loss_superquantile`."
    )
    measure_conflict: bool = Field(
        default=False, description="Record the share of clients that each step moves against, in all and by layer."
    )
    workers: int | None = Field(default=None, ge=1, description="Cores to use. Default: all that the process may.")
    engine: Path = Field(default="auto", description="`compiled`, `general`, or `auto` for compiled where possible.")
    clock: Clock = Field(default_factory=Clock, description="How long clients take; see `[clock]`.")

    def reached(self, accuracy: float | None) -> bool:
        """Whether there is a target, and `accuracy` meets it."""
        return bool(self.target_accuracy and accuracy and accuracy >= self.target_accuracy)
