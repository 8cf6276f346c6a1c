"""The worker that trains a chunk of clients in lockstep."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedweave.core.errors import TrainingError
from fedweave.core.messages import Report, Task
from fedweave.core.randomness import borrowed_globals, derive
from fedweave.core.workspace import Workspace
from fedweave.engine.job import Job
from fedweave.engine.stacked.device import memory_of, seed_device, sent
from fedweave.engine.stacked.gradients import Gradients
from fedweave.engine.stacked.relay import Relay
from fedweave.engine.stacked.seat import Seat
from fedweave.engine.stacked.single import DeviceWorker
from fedweave.engine.stacked.stack import Stack
from fedweave.engine.worker import Played
from fedweave.engine.workspace import longest_sound

_SHARE_OF_MEMORY = 0.3
_VECTORS = 12  # a program's own, and the gradient with its copies
_ACTIVATIONS = 6  # of what autograd keeps: with their gradients, and again for graphs of other widths
_MOST_CLIENTS = 256


def batch_rows(job: Job) -> int:
    """Of a whole batch, or 0 where the local program names none."""
    local = getattr(job.pipeline.local, "inner", job.pipeline.local)
    return min(size, int(job.train.sizes.max())) if isinstance(size := getattr(local, "batch_size", None), int) else 0


def capacity_for(job: Job, row_bytes: int) -> int:
    """How many clients fit in the device's memory at once."""
    rows = batch_rows(job) or 2 * int(job.train.sizes.max())
    each = _VECTORS * job.view.size * job.view.dtype.itemsize + _ACTIVATIONS * rows * row_bytes
    cohort = min(job.pipeline.schedule.most_updates or _MOST_CLIENTS, len(job.train.names))
    return min(int(_SHARE_OF_MEMORY * memory_of(job.device) / each), cohort, _MOST_CLIENTS)


class StackedWorker:
    """It is fastest when the tasks come from largest to smallest, so that those with steps left are the first rows."""

    def __init__(self, single: DeviceWorker, capacity: int) -> None:
        self._job = job = single.job
        self._stack = Stack(job, Gradients(job, single.loss_function), single.pool, capacity, batch_rows(job))
        self._seats = [Seat(single, self._stack, row, self._wait) for row in range(capacity)]
        self._relay: Relay[Played] | None = None
        local = job.pipeline.local
        self._reads = any(
            (local.reads_values, local.vectors_per_client, local.defines("personal"), job.pipeline.upload)
        ) or bool(job.pipeline.held_out)

    def train(self, tasks: Sequence[Task], out: Tensor) -> list[Report]:
        stack, count, seed = self._stack, len(tasks), derive(tasks[0].seed, "stack")
        stack.begin([task.start for task in tasks])
        seed_device(self._job.device, seed)
        with borrowed_globals(seed):
            turns = self._play(tasks)
        start, weights = (stack.matrix(vector)[:count] for vector in (Workspace.start, Workspace.weights))
        updates = torch.sub(start, weights, out=out if out.ndim == 2 else None)
        reports = self._reports(tasks, turns)
        if failed := [row for row, report in enumerate(reports) if report.failure]:
            updates[failed] = 0
        if out.ndim == 1:
            weigh = self._job.pipeline.summing_weight
            factors = [0.0 if own.failure else weigh(task, own) for task, own in zip(tasks, reports, strict=True)]
            torch.mv(updates.T, sent(np.array(factors, float), out.device).to(out.dtype), out=out)
        return reports

    def close(self) -> None:
        """The seats refer back to it, which would keep the device's memory until the next collection."""
        self._seats.clear()

    def _play(self, tasks: Sequence[Task]) -> list[Played]:
        programs = [partial(seat.play, task) for seat, task in zip(self._seats, tasks, strict=False)]
        try:
            self._relay = Relay(programs) if self._reads else None
            turns = self._relay.run(self._flush) if self._relay else [program() for program in programs]
            self._flush()
        finally:
            self._relay = None
        return turns

    def _wait(self, row: int) -> None:
        if self._relay:
            self._relay.wait(row)
        else:
            self._flush()

    def _flush(self) -> None:
        """Run the first client's next operation for all that have it next, until none is left."""
        waiting = [(row, seat.queue) for row, seat in enumerate(self._seats) if seat.queue]
        while waiting:
            operation, *vectors = shared = waiting[0][1][0][0]
            rows = [row for row, queue in waiting if queue[0][0] == shared]
            try:
                operation(self._stack, *vectors, rows, [self._seats[row].queue.popleft()[1] for row in rows])
            except Exception as error:
                tasks = [self._seats[row].task for row in rows]
                who = self._job.train.describe([task.client for task in tasks])
                raise TrainingError(f"round {tasks[0].version + 1}, {who}: {type(error).__name__}: {error}") from error
            waiting = [each for each in waiting if each[1]]

    def _reports(self, tasks: Sequence[Task], turns: list[Played]) -> list[Report]:
        stack, count, reports = self._stack, len(tasks), []
        start, weights = (stack.matrix(vector)[:count] for vector in (Workspace.start, Workspace.weights))
        lengths = torch.stack([torch.linalg.vector_norm(each, dim=1) for each in (start, weights)], 1)
        if spans := stack.gradients.statistics:
            statistics = stack.statistics[:count].clone()
            lengths[:, 1].masked_fill_(~statistics.isfinite().all(1), torch.nan)
            columns = [statistics[:, span].unbind() for span in spans.values()]
            for turn, own in zip(turns, zip(*columns, strict=True), strict=True):
                turn.report.buffers = dict(zip(spans, own, strict=True))
        measures = torch.cat([stack.losses[:count], lengths], 1).tolist()
        for seat, turn, (loss, ignored, before, after) in zip(self._seats, turns, measures, strict=False):
            seat.validate(turn)
            reports.append(turn.judged(loss, after, longest_sound(self._job, before), int(ignored)))
        return reports
