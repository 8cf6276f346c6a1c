"""The compiled path's workers: one per thread, all in this process."""

from collections.abc import Callable
from typing import TypeVar

from fedweave.engine.compiled.compile import compile_job
from fedweave.engine.compiled.worker import CompiledWorker
from fedweave.engine.job import Job
from fedweave.engine.worker import Trainer

Result = TypeVar("Result")


class CompiledTeam:
    def __init__(self, job: Job) -> None:
        self._job, self._plans = job, compile_job(job)
        self._workers: dict[int, CompiledWorker] = {}

    def ready(self, lane: int) -> bool:
        return True

    def run(self, lane: int, work: Callable[[Trainer], Result]) -> Result:
        if lane not in self._workers:  # made on its own thread, so that its memory lies near its core
            self._workers[lane] = CompiledWorker(self._job, self._plans)
        return work(self._workers[lane])

    def close(self) -> None:
        for worker in list(self._workers.values()):
            worker.cancelled = True

    def rest(self) -> None:
        """Threads share everything, so nothing goes stale between batches of work."""
