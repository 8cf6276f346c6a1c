"""The network between the heads."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from fedweave.core.parts import Need, Rule
from fedweave.core.settings import Settings

Name = str | int


class Distillation(Settings):
    """A head trains on the public rows, toward the mean of its own and its neighbours' predictions."""

    temperature: float = Field(default=3.0, gt=0, le=1e3, description="Divides the logits, to soften the predictions.")
    passes: int = Field(default=1, ge=1, description="Over the public rows, at each exchange.")
    batch_size: int = Field(default=64, ge=1, description="Rows per step.")
    lr: float | None = Field(default=None, gt=0, description="Of plain SGD. Default: the clients' SGD rate, or 0.05.")
    outputs: Literal["classes", "values"] | None = Field(
        default=None, description="`classes` averages probabilities, and `values` the outputs. Default: by the targets."
    )
    target: Callable[[Tensor], Tensor] | None = None
    """For other outputs: makes of them what is published and averaged."""
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """With `target`: of a batch's outputs and those means."""

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.target is None) != (self.loss is None) or (self.target and self.outputs):
            raise ValueError("target and loss go together, in place of outputs")
        return self


class Outage(Settings):
    """A head fails, and perhaps returns."""

    cluster: Name = Field(description="Whose. Required.")
    after: int = Field(ge=1, description="Its last round before it fails. Required.")
    rounds: int | None = Field(default=None, ge=1, description="The rounds that it misses. Default: all that are left.")


class Network(Settings):
    """Heads of one family gossip their weights, and the others distil each other's predictions."""

    graph: Literal["ring", "complete"] | tuple[tuple[Name, Name], ...] | None = Field(
        default=None, description="`ring`, `complete` or a list of pairs. Default: a ring, or complete under a rule."
    )
    exchange_every: int = Field(default=5, ge=1, description="A head's rounds between two exchanges.")
    lockstep: bool | None = Field(
        default=None, description="Heads wait for each other at every exchange. Default: only under a rule."
    )
    rule: Rule | None = Field(
        default=None, description="In place of gossip, apply this rule, such as `craft`, to the clusters' updates."
    )
    message_loss: float = Field(default=0.0, ge=0, le=1, description="The chance that a message is lost.")
    outages: tuple[Outage, ...] = Field(default=(), description="See `[[network.outages]]`.")
    distillation: Distillation = Field(default_factory=Distillation, description="See `[network.distillation]`.")

    @property
    def in_lockstep(self) -> bool:
        return bool(self.rule or self.lockstep)

    @model_validator(mode="after")
    def _rule_fits(self) -> Self:
        if self.rule and self.lockstep is False:
            raise ValueError(f"every head applies {self.rule.title} to the same updates, which needs lockstep")
        if self.rule and self.rule.needs & ~Need.ROWS:
            raise ValueError(f"{self.rule.title} needs losses, and heads exchange only updates; use craft or omg")
        return self
