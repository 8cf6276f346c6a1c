"""Refusing the parts with which privacy could not keep its guarantee."""

from fedweave.core.parts import Need, Screen, Stage
from fedweave.core.pipeline import Pipeline
from fedweave.methods.local.dpsgd import DpSgd
from fedweave.methods.schedules.buffered import Buffered
from fedweave.methods.schedules.sync import Sync
from fedweave.methods.stages.clip import Clip
from fedweave.methods.stages.staleness_weights import StalenessWeights
from fedweave.methods.stages.superquantile import Superquantile
from fedweave.privacy.settings import Privacy

_BY_RECORD = "protect records instead, with the local program dp-sgd"


def check_privacy(pipeline: Pipeline, privacy: Privacy | None) -> None:
    """Raises a `ValueError` that names both parts and what to use instead."""
    if isinstance(pipeline.local, DpSgd):
        _check_records(pipeline, privacy)
    if privacy and (problem := _problem(pipeline, privacy)):
        kinds = ["differential privacy"] * privacy.is_differential + ["secure aggregation"] * privacy.secure
        raise ValueError(f"{problem[0]}, which privacy ({' with '.join(kinds)}) rules out; {problem[1]}")


def _check_records(pipeline: Pipeline, privacy: Privacy | None) -> None:
    if privacy and privacy.is_differential:
        raise ValueError(
            "dp-sgd protects records and privacy's noise whole clients, each with an epsilon of its own; use one of "
            "the two. dp-sgd does combine with secure = true"
        )
    if validator := next((stage for stage in pipeline.stages if stage.held_out), None):
        raise ValueError(
            f"{validator.title} reads exact losses on held-out rows, which dp-sgd does not protect; use superquantile, "
            "qfedavg or afl, which get losses with noise"
        )


def _problem(pipeline: Pipeline, privacy: Privacy) -> tuple[str, str] | None:
    schedule, local, rule = pipeline.schedule, pipeline.local, pipeline.rule
    if rule.needs:
        return f"the rule {rule.title} reads single updates", (
            f"use the rule mean, run {rule.title} between clusters whose own sums are private (network.rule), or "
            f"{_BY_RECORD}"
        )
    if problem := next(filter(None, map(_stage_problem, pipeline.stages)), None):
        return problem
    if len(pipeline.screens) > 1:
        return "a second superquantile needs a second histogram of losses", "use one"
    if type(schedule) not in (Sync, Buffered):
        return f"the schedule {schedule.title} does not step on equal batches of updates", "use sync or buffered"
    if isinstance(schedule, Buffered) and schedule.divisor == "weights":
        return "the schedule buffered divides by the sum of its weights", 'use divisor = "size"'
    if local.defines("gather") or local.defines("answer"):
        return f"the local program {local.title} uploads more than its update", "use the local program sgd"
    if privacy.is_differential and local.defines("personal"):
        return f"the local program {local.title} gives clients models of their own, with no noise", (
            "use the local program sgd, or secure = true alone"
        )
    return None


def _stage_problem(stage: Stage) -> tuple[str, str] | None:
    name = f"the stage {stage.title}"
    if type(stage) is Superquantile:
        return (f"{name} filters on exact losses", 'use boundary = "exact"') if stage.boundary == "filter" else None
    if isinstance(stage, Clip):
        return f"{name} reads single updates", "set privacy's own clip"
    if Need.REPLAY in stage.needs:
        return f"{name} reads single updates, to rebuild their data", "use the stage staleness-weights"
    if stage.needs or stage.held_out or isinstance(stage, Screen):
        return f"{name} reads single updates or losses", (
            f"use the stage superquantile or staleness-weights, or {_BY_RECORD}"
        )
    if type(stage).row_factor not in (Stage.row_factor, StalenessWeights.row_factor):
        return f"{name} weighs clients by their work, which tells their sizes", "leave it out"
    return None
