"""A method's parts together, and what follows from their declarations."""

from dataclasses import dataclass
from functools import cached_property

from fedweave.core.local import LocalProgram, Upload
from fedweave.core.messages import Report, Task
from fedweave.core.parts import Need, Rule, Screen, ServerOptimizer, Stage
from fedweave.core.schedule import Schedule

_BEYOND_REPLAY = ("objective", "personal", "brief")


@dataclass(frozen=True)
class Pipeline:
    """A method's parts, with none left to defaults. Raises a `ValueError` for parts that cannot work together."""

    schedule: Schedule
    local: LocalProgram
    stages: tuple[Stage, ...]
    rule: Rule
    server: ServerOptimizer
    upload: Upload | None = None
    measures_conflict: bool = False
    hides_updates: bool = False
    """Whether the server gets only a `Released` mean, and nothing of single clients."""
    is_differential: bool = False
    """Whether noise must cover all that reaches the model. Buffers then stay frozen."""

    def __post_init__(self) -> None:
        schedule, local = self.schedule, self.local
        if not schedule.synchronous and (askers := [*self.screens, *([local] if local.defines("answer") else [])]):
            raise ValueError(
                f"{askers[0].title} questions a whole cohort about one model before anyone trains, and the schedule "
                f"{schedule.title} has no such cohort; use the schedule sync"
            )
        if self.needs(Need.REPLAY) and (local.reads_values or any(map(local.defines, _BEYOND_REPLAY))):
            replayer = next((stage for stage in self.stages if Need.REPLAY in stage.needs), self.rule)
            raise ValueError(
                f"{replayer.title} replays a client's training on the server, as fixed sums of the plain loss's "
                f"gradients, and {local.title} does more than that; use the local program sgd"
            )
        local.check(schedule, self.upload)
        self.rule.check(schedule)
        for stage in self.stages:
            stage.check(schedule, local)
            if stage.only_weighs and not self.rule.reads_weights:
                raise ValueError(f"{stage.title} only sets weights, which {self.rule.title} ignores; use another rule")
            if stage.only_weighs and schedule.most_updates == 1:
                raise ValueError(
                    f"{stage.title} only weighs a step's clients against each other, and this schedule "
                    f"{schedule.title} takes one at a time; use a larger cohort or buffer"
                )

    def needs(self, need: Need) -> bool:
        return need in self.rule.needs or any(need in stage.needs for stage in self.stages)

    @cached_property
    def keeps_rows(self) -> bool:
        return self.measures_conflict or self.needs(Need.ROWS)

    @cached_property
    def asks(self) -> bool:
        """Whether clients answer before they train."""
        return self.needs(Need.LOSSES) or self.local.defines("answer")

    @cached_property
    def screens(self) -> list[Screen]:
        return [stage for stage in self.stages if isinstance(stage, Screen)]

    @cached_property
    def held_out(self) -> float:
        return max((stage.held_out for stage in self.stages), default=0.0)

    def discount(self, staleness: int) -> float:
        if not staleness or any(stage.replaces_discount for stage in self.stages):
            return 1.0
        return self.schedule.discount(staleness)

    def summing_weight(self, task: Task, report: Report) -> float:
        """What a row is multiplied by when only the sum is kept."""
        weight = self.schedule.weight(report.rows) * self.discount(task.staleness) * (task.factor or 1.0)
        for stage in self.stages:
            weight *= stage.row_factor(task, report)
        return weight
