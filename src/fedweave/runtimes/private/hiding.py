"""A step's updates on their way from the clients to a server that learns only their sum."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from fedweave.core.aggregation import Released
from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Delivery, Report, Task
from fedweave.core.parts import Screen
from fedweave.core.schedule import Schedule
from fedweave.engine.engine import Engine
from fedweave.engine.job import Job
from fedweave.methods.schedules.private import Balanced, Sampled
from fedweave.methods.stages.superquantile import Superquantile
from fedweave.privacy.contribution import Appendix, clipping_factors
from fedweave.privacy.entropy import Stream
from fedweave.privacy.plan import NoisePlan
from fedweave.privacy.secure.terms import LEAST_BATCH
from fedweave.privacy.secure.uploads import LEAST_WEIGHT
from fedweave.privacy.settings import Privacy
from fedweave.privacy.tree import Tree
from fedweave.runtimes.private.sums import SecureSum


class Hiding:
    """Does the clients' side for the simulated ones, and the server's up to the mean that it steps on."""

    def __init__(self, job: Job, engine: Engine, privacy: Privacy, plan: NoisePlan | None, seed: int) -> None:
        self._job, self._engine, self._privacy, self._plan = job, engine, privacy, plan
        self._seed = seed if privacy.reproducible else None
        schedule, clients = job.pipeline.schedule, int(np.count_nonzero(job.train.has_data))
        self._size = size = min(schedule.most_updates or 1, clients)
        self._screen = screen = next((each for each in job.pipeline.stages if isinstance(each, Superquantile)), None)
        self._histogram = screen and screen.histogram_for(job.classes if job.classifies else 0)
        self._divisor, self._most = size * (screen.theta if screen else 1), size * (1 if schedule.synchronous else 2)
        self.least = self._least_batch(schedule) if privacy.secure else 1 if schedule.synchronous else size
        """The fewest clients that a step can do with."""
        self._bound, self._appendix = privacy.clip or privacy.clamp, None
        self._by_size = not (plan or screen) and schedule.synchronous
        if not plan:
            if job.train.is_lazy and not privacy.max_rows and (self._by_size or job.view.buffer_names):
                raise ValueError("a secure sum weighs clients by their rows, so lazy clients need privacy's max_rows")
            rows = privacy.max_rows or 1 << (int(job.train.sizes.max()) - 1).bit_length()
            self._appendix = Appendix(job.view.buffers(job.model), rows, self._bound)
        length = job.view.size + (self._appendix.length if self._appendix else 0)
        self._updates = self._secure_sum("updates", length, self._bound, self._bound)
        self._losses = self._histogram and self._secure_sum("losses", self._histogram.length, 1, self._loss_sensitivity)
        self._open_total: np.ndarray | None = None
        self._reports: dict[int, Report] = {}
        self._has_clamped = False
        stages = tuple(each for each in job.pipeline.stages if not isinstance(each, Screen))
        self.pipeline = replace(job.pipeline, schedule=self._own(schedule), stages=stages)
        """As the server has it, which hears no losses."""

    def train(self, tasks: Sequence[Task]) -> Delivery:
        """The reports say nothing of the clients' data. A client's state only passes through."""
        tails = self._tails(tasks) if self._histogram else {task.number: 1.0 for task in tasks}
        if working := [task for task in tasks if tails[task.number]]:
            delivery = self._engine.train(working, partial(self._contribute, tails))
            self._reports |= {report.number: report for report in delivery.reports}
            self._open_total = None if self._updates else delivery.values.numpy()
        for task in (task for task in tasks if self._updates and not tails[task.number]):  # silence would tell
            self._upload(task, None, Report(task.number, rows=0))
        return Delivery([self._told(task) for task in tasks], torch.empty(0))

    def release(self, tasks: Sequence[Task], model: Snapshot, version: int, tree: Tree | None) -> Released | None:
        """`None` where too few have uploaded for a secure sum."""
        size, total, self._open_total = self._job.view.size, self._open_total, None
        if self._updates and (total := self._updates.total([task.client for task in tasks])) is None:
            return None
        total, divisor, buffers = np.zeros(size) if total is None else total, self._divisor, model.buffers
        if self._appendix and self._updates:
            shares, buffers = self._appendix.decode(total[size:], self._updates.terms.scale, buffers)
            divisor = shares if self._by_size and shares else divisor
        elif (noise := self._central_noise("updates", version, size, self._bound)) is not None:
            total = total + (tree.step(noise) if tree and self._privacy.noise == "tree" else noise)
        return Released(torch.from_numpy(total[:size] / divisor).to(model.weights.dtype), buffers)

    def outcomes(self) -> dict[int, str | None]:
        """For the simulation's own tally: by task, why it failed or `None`. One that rested is left out."""
        reports, self._reports = self._reports, {}
        return {number: report.failure for number, report in reports.items()}

    def weight(self, task: Task) -> float:
        """Its discount for staleness, which is all that its header tells."""
        return max(self._job.pipeline.summing_weight(task, Report(task.number)), LEAST_WEIGHT * self._privacy.secure)

    @property
    def _hides_failures(self) -> bool:
        """A failing client then sends zeros, since whether it fails depends on its data."""
        return bool(self._plan or self._histogram)

    @property
    def _loss_sensitivity(self) -> float:
        """Times the ratio of the two multipliers."""
        assert self._histogram and self._screen
        return self._histogram.sensitivity * self._screen.noise_ratio

    def _told(self, task: Task) -> Report:
        report = self._reports.get(task.number)
        if report and report.failure and not self._hides_failures:
            return self._reports.pop(task.number)
        if report and report.extra is not None:
            raise TrainingError(
                f"the local program {self._job.pipeline.local.title} uploads work.extra, which privacy rules out"
            )
        return Report(task.number, state=report.state if report and not report.failure else task.state)

    def _contribute(
        self, tails: dict[int, float], tasks: Sequence[Task], reports: list[Report], rows: np.ndarray
    ) -> np.ndarray:
        factors = clipping_factors(rows, self._privacy.clip) * [
            tails[task.number] * self.weight(task) for task in tasks
        ]
        if not self._updates:
            return factors.astype(rows.dtype) @ rows
        for task, report, row, factor in zip(tasks, reports, rows, factors.tolist(), strict=True):
            if not report.failure:
                row *= factor * (self._appendix.share(report.rows) if self._appendix and self._by_size else 1)
                self._upload(task, row, report)
            elif self._hides_failures:
                self._upload(task, None, Report(task.number, rows=0))
        return np.empty(0)

    def _upload(self, task: Task, update: np.ndarray | None, report: Report) -> None:
        assert self._updates
        values = np.zeros(self._job.view.size, np.float32) if update is None else update
        if self._appendix:
            if not self._has_clamped and (largest := max(values.max(), -values.min())) > self._bound:
                self._has_clamped = True
                warnings.warn(
                    f"a value of {largest:.3g} was cut to {self._bound:g} for the secure sum; raise privacy's clamp",
                    stacklevel=2,
                )
            buffers, scale = {**task.start.buffers, **report.buffers}, self._updates.terms.scale
            values = np.concatenate([values, self._appendix.encode(report.rows, buffers, scale)])
        self._updates.add(task, values, self.weight(task))

    def _tails(self, tasks: Sequence[Task]) -> dict[int, float]:
        """By task, the share of its update that belongs to the tail."""
        histogram, answers = self._histogram, {answer.number: answer for answer in self._engine.ask(tasks)}
        assert histogram
        self._reports |= {number: Report(number, each.failure) for number, each in answers.items() if each.failure}
        vectors = [histogram.encode(answers[task.number].loss) for task in tasks]
        total: np.ndarray | None = np.sum(vectors, axis=0)
        if self._losses:
            for task, vector in zip(tasks, vectors, strict=True):
                self._losses.add(task, vector, 1.0)
            total = self._losses.total([task.client for task in tasks])
        if total is None:
            return dict.fromkeys(answers, 0.0)
        noise = self._central_noise("losses", tasks[0].version, histogram.length, self._loss_sensitivity)
        cut = histogram.cut(total if noise is None else total + noise, self._divisor)
        return {number: histogram.factor(answer.loss, cut) for number, answer in answers.items()}

    def _central_noise(self, purpose: str, version: int, length: int, sensitivity: float) -> np.ndarray | None:
        if not self._plan or self._privacy.kind_of_noise == "distributed":
            return None
        return Stream.fresh(self._seed, "central", purpose, version).normal(length, self._plan.multiplier * sensitivity)

    def _secure_sum(self, purpose: str, length: int, bound: float, sensitivity: float) -> SecureSum | None:
        privacy, plan = self._privacy, self._plan
        if not privacy.secure:
            return None
        terms = {"length": length, "bound": bound, "least": self.least, "most": self._most}
        if plan and privacy.kind_of_noise == "distributed":
            terms |= {"deviation": plan.multiplier * sensitivity, "honest": privacy.honest or self.least}
        limits = {"threshold": privacy.quorum, "turns": plan and plan.cap}
        return SecureSum(privacy.key_holders, self._seed, purpose=purpose, **terms, **limits)

    def _least_batch(self, schedule: Schedule) -> int:
        privacy, size, what = self._privacy, self._size, "cohort" if schedule.synchronous else "buffer"
        is_distributed = privacy.kind_of_noise == "distributed"
        usual = size if is_distributed or not schedule.synchronous else math.floor(min(size / 2, self._divisor))
        least = privacy.min_batch or max(usual, LEAST_BATCH)
        if size < least:
            raise ValueError(f"a secure sum needs {least:,} clients, and a {what} has only {size:,}; make it larger")
        if self._divisor < (needed := LEAST_BATCH if is_distributed else least):
            raise ValueError(
                f"superquantile trains {self._divisor:g} clients of the cohort, and a secure sum needs {needed:,}, "
                "since the others' zeros hide nobody; raise theta or the cohort"
            )
        if (privacy.honest or 0) > least:
            raise ValueError(f"a sum may have as few as {least:,} clients, so {privacy.honest:,} cannot all be honest")
        return least

    def _own(self, schedule: Schedule) -> Schedule:
        if self._plan and self._plan.rate:
            return Sampled(**dict(schedule), rate=self._plan.rate, seed=self._seed)
        if self._privacy.secure and not schedule.synchronous:
            return Balanced(**dict(schedule), limit=self._most, weigh=self.weight)
        return schedule
