"""The server: a state machine with no I/O, clock or threads. It hands out tasks and takes results."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedweave.core.aggregation import Aggregator, Held, Released
from fedweave.core.exchange import gather, screen
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Answer, Delivery, Task
from fedweave.core.pipeline import Pipeline
from fedweave.core.randomness import derive
from fedweave.core.replay import Replay
from fedweave.core.schedule import Roster
from fedweave.core.stored import storable


@storable
class Failure(NamedTuple):
    """An update that was left out."""

    round: int
    client: int
    reason: str


class Step(NamedTuple):
    """What one server step did, and what happened since the last."""

    round: int
    tasks: list[Task]
    failures: list[Failure]
    lost: int
    """Trips that brought nothing back."""
    discarded: int
    """Trips that the schedule cancelled, or found too stale."""
    figures: dict[str, float]


@storable
@dataclass
class ServerState:
    """All that lasts from one step to the next."""

    model: Snapshot
    version: int = 0
    dispatched: int = 0
    uploads: int = 0
    extra_bytes: int = 0
    """Of answers, briefs and extras."""
    in_flight: dict[int, Task] = field(default_factory=dict)
    buffered: dict[int, Task] = field(default_factory=dict)
    held: list[Held] = field(default_factory=list)
    """The updates of buffered tasks, as they were delivered."""
    parts: dict[str, Any] = field(default_factory=dict)
    clients: dict[int, Any] = field(default_factory=dict)

    @property
    def trips(self) -> int:
        """Those that have ended, in any way."""
        return self.dispatched - len(self.in_flight)


class Server:
    """A runtime starts what `dispatch` gives, and tells the server of each end with `arrive` or `lose`.

    It passes the updates of arrived tasks to `receive`: at once, or only when the server is `ready` and they are
    `awaited`. It calls `step` when the server is ready and awaits nothing.

    Where the pipeline `asks`, the answers of `unasked` tasks go to `hear` first. Once the server is ready and none
    is unasked, `brief` decides who trains and with what.

    Where the pipeline `hides_updates`, deliveries hold no values, and `step` is given the mean of the `batch`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        start: Snapshot | ServerState,
        layers: Mapping[str, slice],
        has_data: np.ndarray,
        seed: int,
        slowness: np.ndarray | None = None,
        replay: Replay | None = None,
        rounds: int | None = None,
        turns_left: np.ndarray | None = None,
    ) -> None:
        """`start` is the first model, or the state after a step. The caller keeps `turns_left` up to date."""
        self.state = state = start if isinstance(start, ServerState) else ServerState(start)
        self._pipeline, self._schedule = pipeline, pipeline.schedule
        self._has_data, self._seed = has_data, seed
        tasks = [*state.in_flight.values(), *state.buffered.values()]
        self._busy, self._versions = Counter(task.client for task in tasks), Counter(task.version for task in tasks)
        slowness = np.ones(len(has_data)) if slowness is None else slowness
        position = state.version, state.dispatched, state.in_flight, state.buffered, self._busy
        self._roster = Roster(np.flatnonzero(has_data), slowness, seed, *position, turns_left)
        if turns_left is not None:
            self._busy |= Counter(np.flatnonzero(has_data & (turns_left <= 0)).tolist())
        self._aggregator = Aggregator(pipeline, layers, seed, replay, self._roster.clients, rounds)
        self._briefs_at_dispatch = pipeline.local.defines("brief") and not pipeline.local.defines("answer")
        self._open = False
        self._failures: list[Failure] = []
        self._lost = self._discarded = 0

    @property
    def ready(self) -> bool:
        return self._open and self._schedule.ready(self._roster, self.state.parts.get("schedule"))

    @property
    def batch(self) -> list[Task]:
        """Once `ready`, the tasks of the next step."""
        return self._schedule.batch(self._roster, self.state.parts.get("schedule"))

    @property
    def awaited(self) -> list[Task]:
        """Once `ready`, the tasks of the next step whose updates have yet to be received."""
        received = self._received()
        return _in_order(task for task in self.batch if task.number not in received and task.factor != 0)

    @property
    def unasked(self) -> list[Task]:
        """Once `ready`, the tasks of the next step whose answers have yet to be heard."""
        return _in_order(task for task in self.batch if task.answer is None) if self._pipeline.asks else []

    def dispatch(self) -> list[Task]:
        """The tasks to start now."""
        if self._open and not self._schedule.refills:
            return []
        parts, self._open = self.state.parts, True
        clients, parts["schedule"] = self._schedule.select(self._roster, parts.get("schedule"))
        return [self._start(int(client)) for client in clients]

    def arrive(self, number: int) -> bool:
        """A task has ended with an update. Returns whether the update is wanted."""
        task, state = self._end(number), self.state
        state.uploads += 1
        # A simulated client trains only now, and may have had another turn since this one was dispatched.
        task.staleness, task.state = state.version - task.version, state.clients.get(task.client)
        if not self._schedule.admits(task.staleness) or self._is_retired(task.client):
            self._discard(task)
            return False
        state.buffered[number] = task
        for surplus in self._schedule.surplus(self._roster, state.parts.get("schedule")):
            state.held = [held for held in state.held if held.tasks[0] is not surplus]
            self._discard(state.buffered.pop(surplus.number))
        return number in state.buffered

    def lose(self, number: int) -> None:
        """A task has ended with nothing: its client dropped out, or ran out of time."""
        self._release(self._end(number))
        self._lost += 1

    def lose_all(self) -> None:
        """Between two steps, as when the server crashes: no task that is under way will ever be used."""
        state = self.state
        state.in_flight |= state.buffered
        state.buffered.clear()
        state.held = []
        for number in list(state.in_flight):
            self.lose(number)

    def excuse(self, absent: frozenset[int]) -> None:
        """Just these clients cannot be reached. Schedules pass them over where they can."""
        self._busy.update(absent - self._roster.absent)
        for client in self._roster.absent - absent:
            self._free(client)
        self._roster.absent = absent

    def hear(self, answers: Sequence[Answer]) -> list[Failure]:
        """Take arrived tasks' answers."""
        state, failures, numbers = self.state, [], [answer.number for answer in answers]
        silent = {number for number, task in state.buffered.items() if task.answer is None}
        if len(silent.intersection(numbers)) < len(numbers):
            raise ValueError(f"tasks {numbers} include one that has not arrived or has already answered")
        for answer in answers:
            state.extra_bytes += _bytes(answer.content)
            if answer.failure is None:
                state.buffered[answer.number].answer = answer
            else:
                failures.append(self._fail(answer.number, answer.failure))
                state.uploads -= 1
        return failures

    def brief(self) -> None:
        """Act on the answers that have been heard since the last call."""
        state, cohort = self.state, _in_order(self.batch) if self._pipeline.asks else []
        if not (new := [task for task in cohort if task.factor is None]):
            return
        screen(self._pipeline, cohort)
        state.uploads -= sum(task.factor == 0 for task in new)
        if self._pipeline.local.defines("answer"):
            if len(new) == len(cohort):
                self._gather([(task.client, task.answer.rows, task.answer.content) for task in new if task.answer])
            for task in new:
                self._brief(task)

    def receive(self, delivery: Delivery) -> list[Failure]:
        """Take arrived tasks' updates. A delivery that does not fit raises a `ValueError` and changes nothing."""
        self._check(delivery)
        state, held, failures = self.state, Held([], [], delivery.values), []
        for report in delivery.reports:
            task = state.buffered[report.number]
            if report.failure is not None:
                failures.append(self._fail(task.number, report.failure))
                continue
            state.extra_bytes += _bytes(report.extra)
            held.tasks.append(task)
            held.reports.append(report)
            if report.state is not None or task.state is not None:
                state.clients[task.client] = report.state
        if failures and self._pipeline.keeps_rows:
            held = held._replace(values=held.values[torch.tensor([each.failure is None for each in delivery.reports])])
        if self._pipeline.hides_updates:  # apart, so that any one can still be discarded
            state.held += [Held([task], [each], held.values) for task, each in zip(*held[:2], strict=True)]
        elif held.tasks:
            state.held.append(held)
        return failures

    def step(self, released: Released | None = None) -> Step:
        """Apply the schedule's batch. With none, the round passes and the model stays."""
        state, batch = self.state, self.batch
        numbers = {task.number for task in batch if task.factor != 0}
        taken = [held for held in state.held if held.tasks[0].number in numbers]
        tasks, figures = [task for held in taken for task in held.tasks], dict[str, float]()
        if {task.number for task in tasks} != numbers:
            raise ValueError("the step's updates must all have been received, and apart from those of other steps")
        if released:
            state.model, state.parts, figures = self._aggregator.apply_released(
                released, state.model, state.version, state.parts
            )
        elif self._pipeline.hides_updates:
            tasks = []
        elif tasks:
            state.model, state.parts, figures = self._aggregator.apply(
                taken, state.model, state.version, state.parts, self._versions
            )
            reports = (report for held in taken for report in held.reports)
            self._gather([(task.client, each.rows, each.extra) for task, each in zip(tasks, reports, strict=True)])
        if self._pipeline.screens:
            figures["rested"] = len(batch) - len(tasks)
        state.held = [held for held in state.held if held.tasks[0].number not in numbers]
        for task in batch:
            self._release(state.buffered.pop(task.number))
        for number in list(state.in_flight) if self._schedule.abandons else ():
            self._discard(self._end(number))
        self._roster.version = state.version = state.version + 1
        step = Step(state.version, tasks, self._failures, self._lost, self._discarded, figures)
        self._open, self._failures, self._lost, self._discarded = False, [], 0, 0
        return step

    def _received(self) -> set[int]:
        return {task.number for held in self.state.held for task in held.tasks}

    def _start(self, client: int) -> Task:
        state, number = self.state, self.state.dispatched
        if not (0 <= client < len(self._has_data) and self._has_data[client]):
            raise ValueError(f"the schedule chose client {client}, which does not exist or has no data")
        seed, delay = derive(self._seed, "task", client, number), self._schedule.delay(client, state.parts["schedule"])
        task = Task(number, client, state.version, state.model, seed, state.clients.get(client), delay)
        for at, stage in enumerate(self._pipeline.stages):
            task.start = stage.send(task, state.parts.get(f"stage {at}"))
        if self._briefs_at_dispatch:
            self._brief(task)
        state.in_flight[number] = task
        self._roster.dispatched = state.dispatched = number + 1
        self._busy[client] += 1
        self._versions[task.version] += 1
        return task

    def _brief(self, task: Task) -> None:
        if task.factor != 0:
            task.brief = self._pipeline.local.brief(task, self.state.parts.get("local"))
            self.state.extra_bytes += _bytes(task.brief)

    def _gather(self, uploads: list[tuple[int, int, Tensor | None]]) -> None:
        parts = self.state.parts
        parts["local"] = gather(self._pipeline, uploads, len(self._roster.clients), parts.get("local"))

    def _fail(self, number: int, reason: str) -> Failure:
        self._release(task := self.state.buffered.pop(number))
        self._failures.append(Failure(self.state.version + 1, task.client, reason))
        return self._failures[-1]

    def _end(self, number: int) -> Task:
        if number not in self.state.in_flight:
            raise ValueError(f"task {number} was never dispatched, or has already ended")
        return self.state.in_flight.pop(number)

    def _discard(self, task: Task) -> None:
        self._release(task)
        self._discarded += 1

    def _release(self, task: Task) -> None:
        if left := self._versions.pop(task.version) - 1:
            self._versions[task.version] = left
        self._free(task.client)

    def _free(self, client: int) -> None:
        if left := max(self._busy.pop(client) - 1, int(self._is_retired(client))):
            self._busy[client] = left

    def _is_retired(self, client: int) -> bool:
        return self._roster.turns_left is not None and self._roster.turns_left.item(client) <= 0

    def _check(self, delivery: Delivery) -> None:
        numbers = [report.number for report in delivery.reports]
        if len(set(numbers)) < len(numbers) or not (self.state.buffered.keys() - self._received()) >= set(numbers):
            raise ValueError(f"tasks {numbers} include one that has not arrived or is already delivered")
        size = len(self.state.model.weights)
        expected = (len(numbers), size) if self._pipeline.keeps_rows else (size,)
        if delivery.values.shape != expected and not self._pipeline.hides_updates:
            raise ValueError(f"expected updates of shape {expected}, not {tuple(delivery.values.shape)}")


def _in_order(tasks: Iterable[Task]) -> list[Task]:
    return sorted(tasks, key=lambda task: task.number)


def _bytes(values: Tensor | None) -> int:
    return 0 if values is None else values.nbytes
