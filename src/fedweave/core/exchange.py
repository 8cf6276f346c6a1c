"""The server's side of what passes before training, and beside the updates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedweave.core.local import Shared
from fedweave.core.messages import Task
from fedweave.core.pipeline import Pipeline


def screen(pipeline: Pipeline, cohort: Sequence[Task]) -> None:
    """Give a factor to each task that has answered and has none. Once a cohort is screened, latecomers rest."""
    new = [task for task in cohort if task.factor is None]
    factors = np.full(len(new), float(len(new) == len(cohort) or not pipeline.screens))
    if pipeline.screens and factors.any():
        answers = [task.answer for task in new if task.answer]
        losses = np.array([answer.loss for answer in answers])
        weights = before = np.array([pipeline.schedule.weight(answer.rows) for answer in answers], np.float64)
        for stage in pipeline.screens:
            weights = np.asarray(stage.weigh(losses, weights / weights.sum()), np.float64)
            if weights.shape != before.shape or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
                raise ValueError(
                    f"{stage.title} must give each client a finite weight, some positive and none negative"
                )
        factors = weights / weights.sum() * before.sum() / before
    for task, factor in zip(new, factors.tolist(), strict=True):
        task.factor = factor


def gather(pipeline: Pipeline, uploads: Sequence[tuple[int, int, Tensor | None]], population: int, state: Any) -> Any:
    """The local program's next state on the server, from (client, rows, upload) in any order."""
    if not (given := {client: (rows, upload) for client, rows, upload in uploads if upload is not None}):
        return state
    values = {client: given[client][1] for client in sorted(given)}
    return pipeline.local.gather(Shared(values, {client: given[client][0] for client in values}, population), state)
