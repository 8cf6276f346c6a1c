"""Simulated clients' side of a hidden sum."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from fedweave.core.messages import Report, Task
from fedweave.engine.engine import Engine
from fedweave.privacy.quantile import Cut
from fedweave.runtimes.private.arrangement import LOSSES, UPDATES, Arrangement
from fedweave.runtimes.private.sums import SecureSum


class SimulatedContributors:
    """Updates are clipped, and added up or uploaded, on the core that trained them."""

    def __init__(self, arrangement: Arrangement, engine: Engine, seed: int) -> None:
        self._arrangement, self._engine, privacy = arrangement, engine, arrangement.privacy
        self._sums = {
            purpose: SecureSum(
                privacy.key_holders, seed if privacy.reproducible else None, **arrangement.terms(purpose)
            )
            for purpose in (arrangement.lengths if privacy.secure else ())
        }
        self._open_total: np.ndarray | None = None
        self._losses: dict[int, float] = {}
        self._reports: dict[int, Report] = {}

    @property
    def scale(self) -> int:
        return self._sums[UPDATES].terms.scale

    def histogram(self, tasks: Sequence[Task]) -> np.ndarray | None:
        histogram, answers = self._arrangement.histogram, self._engine.ask(tasks)
        assert histogram
        self._losses = {each.number: each.loss for each in answers}
        self._reports |= {each.number: Report(each.number, each.failure) for each in answers if each.failure}
        vectors = [histogram.encode(self._losses[task.number]) for task in tasks]
        if not self._sums:
            return np.sum(vectors, axis=0)
        for task, vector in zip(tasks, vectors, strict=True):
            self._sums[LOSSES].add(task, vector, 1.0)
        return self._sums[LOSSES].total([task.client for task in tasks])

    def contribute(self, tasks: Sequence[Task], cut: Cut | None) -> list[Report]:
        arrangement = self._arrangement
        tails = {task.number: arrangement.tail(self._losses.get(task.number, math.nan), cut) for task in tasks}
        if working := [task for task in tasks if tails[task.number]]:
            delivery = self._engine.train(working, partial(self._reduce, tails))
            self._reports |= {report.number: report for report in delivery.reports}
            self._open_total = delivery.values.numpy()
        for task in (task for task in tasks if self._sums and not tails[task.number]):  # silence would tell
            self._upload(task, Report(task.number), None, 0.0)
        return [arrangement.told(task, self._reports.get(task.number)) for task in tasks]

    def total(self, tasks: Sequence[Task]) -> np.ndarray | None:
        total, self._open_total = self._open_total, None
        if self._sums:
            return self._sums[UPDATES].total([task.client for task in tasks])
        return np.zeros(self._arrangement.lengths[UPDATES]) if total is None else total

    def outcomes(self) -> dict[int, str | None]:
        reports, self._reports = self._reports, {}
        return {number: report.failure for number, report in reports.items()}

    def _reduce(
        self, tails: dict[int, float], tasks: Sequence[Task], reports: list[Report], rows: np.ndarray
    ) -> np.ndarray:
        arrangement = self._arrangement
        factors = arrangement.factors(rows, [tails[task.number] * arrangement.weight(task) for task in tasks])
        if not self._sums:
            return factors.astype(rows.dtype) @ rows
        for task, report, row, factor in zip(tasks, reports, rows, factors.tolist(), strict=True):
            if arrangement.hides_failures or not report.failure:
                self._upload(task, report, None if report.failure else row, factor)
        return np.empty(0)

    def _upload(self, task: Task, report: Report, update: np.ndarray | None, factor: float) -> None:
        vector = self._arrangement.vector(task, report, update, factor, self.scale)
        self._sums[UPDATES].add(task, vector, self._arrangement.weight(task))
