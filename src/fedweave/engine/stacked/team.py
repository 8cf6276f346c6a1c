"""A device's workers, and which of them trains."""

from collections.abc import Callable, Sequence

from torch import Tensor

from fedweave.core.cores import Assist
from fedweave.core.messages import Report, Task
from fedweave.engine.job import Job
from fedweave.engine.stacked.check import obstacle
from fedweave.engine.stacked.single import DeviceWorker
from fedweave.engine.stacked.worker import StackedWorker, capacity_for
from fedweave.engine.worker import Trainer


class DeviceTeam:
    """It has one lane. The stack exists only from the first training until `close`."""

    assist: Assist | None = None
    chunks = 1

    def __init__(self, job: Job, stacks: bool) -> None:
        self._single, self._stacked = DeviceWorker(job), list[StackedWorker]()
        self.capacity = capacity_for(job, self._single.row_bytes)
        self.obstacle: str | None = "it was asked for"
        """Why clients train one at a time, if they do."""
        if stacks:
            too_large = "a stack of this model would not fit in the device's memory"
            self.obstacle = obstacle(job, self._single.loss_function) if self.capacity else too_large

    def train(self, tasks: Sequence[Task], out: Tensor) -> list[Report]:
        if self.obstacle:
            return self._single.train(tasks, out)
        self._stacked = self._stacked or [StackedWorker(self._single, self.capacity)]
        return self._stacked[0].train(tasks, out)

    def ready(self, lane: int) -> bool:
        return False

    def run[Result](self, lane: int, work: Callable[[Trainer], Result]) -> Result:
        return work(self._single)

    def rest(self) -> None:
        """It holds nothing between two batches of work."""

    def close(self) -> None:
        while self._stacked:
            self._stacked.pop().close()
