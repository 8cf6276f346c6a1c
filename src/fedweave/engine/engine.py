"""The engine: chooses a path, and shares cohorts among its workers."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from fedweave.core.cores import TreeSum, use_cores
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Answer, Delivery, Report, Task
from fedweave.core.randomness import derive
from fedweave.engine.compiled.builder import Unsupported
from fedweave.engine.compiled.team import CompiledTeam
from fedweave.engine.general.team import GeneralTeam
from fedweave.engine.job import Job
from fedweave.engine.recycler import Recycler
from fedweave.engine.scoring import Request, Scores

Path = Literal["auto", "compiled", "general"]
Reduce = Callable[[Sequence[Task], list[Report], np.ndarray], np.ndarray]
"""Of tasks, their reports, and their updates as rows that it may change."""

_CHUNKS = 24
_LARGEST_CHUNK = 1024  # rows, unless one client has more


class Choice(NamedTuple):
    """Which path the engine took, and why."""

    path: Literal["compiled", "general"]
    reason: str


class Engine:
    """Trains and evaluates clients. Its results depend on the path, but not on the number of cores."""

    def __init__(self, job: Job, path: Path = "auto") -> None:
        self._job = job
        self._memory = Recycler(job.view.dtype)
        self._team, self.choice = _choose(job, path)

    def train(self, tasks: Sequence[Task], reduce: Reduce | None = None) -> Delivery:
        """The tasks' updates as rows, or only their sum if the method needs no more.

        With `reduce`, the sum of what that makes of a few tasks at a time, on the core that trained them.
        """
        (tasks, chunks), size = self._shares(tasks), self._job.view.size
        reports: list[Report] = [None] * len(tasks)  # type: ignore[list-item]
        matrix = self._memory.take(len(tasks) * size).reshape(-1, size) if self._job.pipeline.keeps_rows else None
        summed = TreeSum(len(chunks))

        def train_chunk(lane: int, number: int) -> None:
            chunk = chunks[number]
            if reduce:
                out = self._memory.take(len(tasks[chunk]) * size).reshape(-1, size)
            else:
                out = self._memory.take(size) if matrix is None else matrix[chunk]
            reports[chunk] = self._team.run(lane, lambda worker: worker.train(tasks[chunk], torch.from_numpy(out)))
            if matrix is None:
                summed.add(number, reduce(tasks[chunk], reports[chunk], out) if reduce else out)

        with use_cores() as cores:
            cores.share(train_chunk, range(len(chunks)), self._team.ready)
        self._team.rest()
        return Delivery(reports, torch.from_numpy(summed.total if matrix is None else matrix))

    def ask(self, tasks: Sequence[Task]) -> list[Answer]:
        tasks, chunks = self._shares(tasks)
        answers: list[Answer] = [None] * len(tasks)  # type: ignore[list-item]

        def ask_chunk(lane: int, chunk: slice) -> None:
            answers[chunk] = self._team.run(lane, lambda worker: worker.ask(tasks[chunk]))

        with use_cores() as cores:
            cores.share(ask_chunk, chunks, self._team.ready)
        self._team.rest()
        return answers

    def evaluate(self, model: Snapshot, clients: np.ndarray, request: Request, states: Mapping[int, Any]) -> Scores:
        """These clients' scores, which are zero for one that has no rows.

        Those in `states` are scored on their personal models.
        """
        test, scores, adding = (
            self._job.populations[request.purpose],
            Scores.zeros(len(clients), self._job),
            threading.Lock(),
        )

        def score_chunk(lane: int, places: np.ndarray) -> None:
            members, seed = clients[places].tolist(), derive(request.seed, "chunk", int(places[0]))
            own = [states.get(client) for client in members]
            part = self._team.run(lane, lambda one: one.evaluate(model, members, own, request._replace(seed=seed)))
            with adding:
                scores.fill(places.tolist(), part)

        with use_cores() as cores:
            for first in range(0, len(clients), test.loaded_at_once):
                sizes = test.load(clients[first : first + test.loaded_at_once].tolist())
                order, chunks = _chunks(sizes)
                cores.share(score_chunk, [first + order[chunk] for chunk in chunks], self._team.ready)
        self._team.rest()
        return scores

    def close(self) -> None:
        self._team.close()

    def _shares(self, tasks: Sequence[Task]) -> tuple[list[Task], list[slice]]:
        order, chunks = _chunks(np.maximum(self._job.train.load([task.client for task in tasks]), 1))
        return [tasks[at] for at in order], chunks


def _choose(job: Job, path: Path) -> tuple[CompiledTeam | GeneralTeam, Choice]:
    if path == "general":
        return GeneralTeam(job), Choice("general", "it was asked for")
    try:
        return CompiledTeam(job), Choice("compiled", "every layer has a kernel, and the result matches autograd")
    except Unsupported as reason:
        if path == "compiled":
            raise ValueError(f"this model cannot take the compiled path: {reason}") from reason
        return GeneralTeam(job), Choice("general", str(reason))


def _chunks(sizes: np.ndarray) -> tuple[np.ndarray, list[slice]]:
    """The clients from largest to smallest, cut into shares of work by their sizes alone.

    Empty clients are in no share. The last shares are the smallest, so that the cores finish together.
    """
    order = np.argsort(-sizes, kind="stable")
    ends = np.cumsum(sizes[order])
    total, chunks, first, done = int(ends[-1]), [], 0, 0
    while done < total:
        share = min(total / _CHUNKS, _LARGEST_CHUNK, (total - done) / 4)
        last = int(np.searchsorted(ends, done + share))
        chunks.append(slice(first, last + 1))
        first, done = last + 1, int(ends[last])
    return order, chunks
