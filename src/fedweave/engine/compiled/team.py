"""The compiled path's workers: one per thread, all in this process."""

from collections.abc import Callable
from typing import TypeVar

from fedweave.engine.compiled.compile import Plans
from fedweave.engine.compiled.worker import CompiledWorker
from fedweave.engine.job import Job
from fedweave.engine.kernels.runner import Runner
from fedweave.engine.worker import Trainer

Result = TypeVar("Result")

_WORTH_SHARING = 50_000_000  # multiplications in a pass, which take about a millisecond


class CompiledTeam:
    def __init__(self, job: Job) -> None:
        self._job, self._plans = job, Plans(job)
        self._workers: dict[int, CompiledWorker] = {}
        self._runners: dict[int, Runner] = {}
        self.assist = self._assist if self._plans.train.multiplications >= _WORTH_SHARING else None

    def ready(self, lane: int) -> bool:
        return True

    def run(self, lane: int, work: Callable[[Trainer], Result]) -> Result:
        if lane not in self._workers:  # made on its own thread, so that its memory lies near its core
            self._workers[lane] = CompiledWorker(self._job, self._plans, self._runner(lane))
        return work(self._workers[lane])

    def _assist(self, lane: int, busy: int) -> None:
        self._runner(lane).assist(self._runner(busy))

    def _runner(self, lane: int) -> Runner:
        return self._runners.get(lane) or self._runners.setdefault(lane, Runner())

    def close(self) -> None:
        for worker in list(self._workers.values()):
            worker.cancelled = True

    def rest(self) -> None:
        """Threads share everything, so nothing goes stale between batches of work."""
