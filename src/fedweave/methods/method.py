"""A federated method as a list of parts."""

from typing import Self

from pydantic import Field, field_validator, model_validator

from fedweave.core.local import LocalProgram, Upload
from fedweave.core.parts import Rule, ServerOptimizer, Stage
from fedweave.core.pipeline import Pipeline
from fedweave.core.schedule import Schedule
from fedweave.core.settings import Settings
from fedweave.methods.local.sgd import LocalSgd
from fedweave.methods.optimizers import ServerSgd
from fedweave.methods.rules.mean import Mean
from fedweave.methods.schedules.sync import Sync


class Method(Settings):
    """Schedule, local program, stages, rule and server optimizer. With no arguments it is FedAvg."""

    schedule: Schedule = Field(default_factory=Sync)
    local: LocalProgram = Field(default_factory=LocalSgd)
    upload: Upload | None = None
    stages: tuple[Stage, ...] = ()
    rule: Rule = Field(default_factory=Mean)
    server: ServerOptimizer | None = None
    """Default: a plain step at the rule's own rate."""
    privacy: None = None

    @field_validator("privacy", mode="before")
    @classmethod
    def _no_privacy(cls, value: object) -> None:
        if value is not None:
            raise ValueError("fedweave has no privacy mechanism")

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        self.pipeline()
        return self

    def pipeline(self, measures_conflict: bool = False) -> Pipeline:
        server = self.server or ServerSgd(lr=self.rule.server_lr)
        return Pipeline(self.schedule, self.local, self.stages, self.rule, server, self.upload, measures_conflict)
