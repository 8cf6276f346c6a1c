"""One client's workspace in a stack, which queues the operations of its local program."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from torch import Tensor

from fedweave.core.flat import Snapshot
from fedweave.core.messages import Task
from fedweave.core.workspace import Batch, Vector
from fedweave.engine.rows import Rows
from fedweave.engine.scoring import Describe, Scores
from fedweave.engine.stacked.single import DeviceWorker
from fedweave.engine.stacked.stack import Stack
from fedweave.engine.worker import Player

Operation = tuple[tuple[Any, ...], Any]
"""What clients must share to run it together, which is a method of `Stack` and its vectors; and their own arguments."""


class Seat(Player):
    def __init__(self, scorer: DeviceWorker, stack: Stack, row: int, wait: Callable[[int], None]) -> None:
        """`wait(row)` returns once the queue has been run."""
        self._scorer, self._stack, self._row, self._wait, self._vectors = scorer, stack, row, wait, count()
        self.queue: deque[Operation] = deque()
        self._defers = True
        super().__init__(scorer.job)

    def _allocate(self) -> Tensor:
        return self._stack.matrix(next(self._vectors))[self._row]

    def begin(self, task: Task) -> None:
        super().begin(task)
        self.queue.clear()
        self._defers = True

    def hold(self, model: Snapshot) -> None:
        """The stack has already loaded it."""

    def settle(self) -> None:
        if self.queue:
            self._wait(self._row)

    def _queue(self, shared: tuple[Any, ...], own: Any) -> None:
        self.queue.append((shared, own))
        if not self._defers:
            self.settle()

    def step(self, weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
        self._queue((Stack.descend, weights, into), (*self.locate(batch), lr, self.counts))

    def blend(self, into: Vector, a: float, x: Vector, b: float = 0.0, y: Vector | None = None) -> None:
        self.check_writable(into)
        self._queue((Stack.blend, into, x, y), (a, b))

    def add_reached(self, into: Vector, a: float, x: Vector) -> None:
        self.check_writable(into)
        self._queue((Stack.add_reached, into, x), (a,))

    def clear(self, vector: Vector) -> None:
        self.check_writable(vector)
        self._queue((Stack.clear, vector), None)

    def take(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, y = super().take(batch)
        return x.to(self.job.device), y.to(self.job.device)

    def reached(self) -> list[bool]:
        self.settle()
        return self._stack.gradients.reached

    def total_loss(self) -> float:
        self.settle()
        return float(self._stack.losses[self._row, 0])

    def tensor(self, vector: Vector) -> Tensor:
        self.settle()
        self._defers = False
        return self.tensors[vector].detach()

    def buffers(self) -> dict[str, Tensor]:
        if spans := self._stack.gradients.statistics:
            self.settle()
        return {name: self._stack.statistics[self._row, span] for name, span in spans.items()}

    def _changed_buffers(self) -> dict[str, Tensor]:
        """The worker reads all clients' at once."""
        return {}

    def score(
        self, model: Snapshot, clients: Sequence[Rows], describe: Describe, seed: int, keep: bool = False
    ) -> Scores:
        return self._scorer.score(model, clients, describe, seed, keep)
