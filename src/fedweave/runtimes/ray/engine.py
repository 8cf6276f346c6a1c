"""The engine, with its chunks done by engines on Ray actors."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fedweave.core.cores import TreeSum
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Answer, Delivery, Report, Task
from fedweave.engine.chunks import CHUNKS, branches
from fedweave.engine.clients import Clients
from fedweave.engine.engine import Engine, Path, Reduce, Sitting
from fedweave.engine.job import Job
from fedweave.engine.losses import Loss
from fedweave.engine.scoring import Request, Scores
from fedweave.runtimes.ray.parcels import packed
from fedweave.runtimes.ray.pool import Pool, Resident, shared_pool

_CALL_BYTES = 1 << 26  # of clients' updates and states, unless one chunk has more


class RayEngine(Engine):
    """It connects when it first has work. Up to `CHUNKS` actors get the very chunks that local cores would."""

    def __init__(self, job: Job, path: Path, address: str, workers: int | None) -> None:
        super().__init__(job, path)
        self._cluster, self._held = (address, workers), ExitStack()
        self._connected: Pool | None = None
        self._stored: dict[str, Resident] = {}
        self._models = WeakKeyDictionary[Snapshot, Resident]()
        self._loss_as_sent: list[bytes] = []

    def train_chunks(self, chunks: Sequence[list[Task]], reduce: Reduce | None = None) -> Delivery:
        """`reduce` runs here, since it may hold keys and a record of uploads."""
        summed, (matrix, rows), sent = TreeSum(len(chunks)), self._room_for(chunks), self._as_sent(chunks)

        def train(branch: range) -> Sequence[Report]:
            own, first = [sent[at] for at in branch], branch.start
            delivery: Delivery = self._call(_Station.train, _starts(own), own, _as_rows if reduce else None)
            reports, values = list(delivery.reports), delivery.values.numpy()
            if matrix is None:
                summed.add(first, reduce(chunks[first], reports, values) if reduce else values, len(branch))
            else:
                for at, part in zip(branch, np.split(values, np.cumsum([*map(len, own)])[:-1]), strict=True):
                    rows[at][:] = part
            return reports

        singly = [range(at, at + 1) for at in range(len(chunks))]
        parts = self._spread(train, singly if reduce else self._branches("train", _members(chunks), matrix is not None))
        return Delivery([*chain(*parts)], torch.from_numpy(summed.total if matrix is None else matrix))

    def ask_chunks(self, chunks: Sequence[list[Task]]) -> list[Answer]:
        def ask(branch: range) -> list[Answer]:
            own = [sent[at] for at in branch]
            return self._call(_Station.ask, _starts(own), own)

        sent = self._as_sent(chunks)
        return [*chain(*self._spread(ask, self._branches("train", _members(chunks))))]

    def score_chunks(self, model: Snapshot, chunks: Sequence[Sitting], request: Request) -> list[Scores]:
        def score(branch: range) -> list[Scores]:
            return self._call(_Station.score, [stored], stored, [chunks[at] for at in branch], request)

        stored = self._stored_model(model)
        return [*chain(*self._spread(score, self._branches(request.purpose, [each.clients for each in chunks])))]

    def connect(self) -> None:
        self._spread(lambda _: self._call(_Station.open, []), [None])

    def close(self) -> None:
        super().close()
        self._connected, self._loss_as_sent = None, []
        self._stored, self._models = {}, WeakKeyDictionary()
        self._held.close()

    @property
    def _pool(self) -> Pool:
        if self._connected is None:
            pool = self._held.enter_context(shared_pool(*self._cluster))
            station = _Station(self._job, "general" if self.choice.path == "general" else "compiled")
            self._stored["station"], self._connected = pool.store(station, "the model, method, loss or data"), pool
        return self._connected

    @property
    def _actors(self) -> int:
        """As planned at the start, so that losing some changes no result."""
        return self._pool.size

    @property
    def _least_chunks(self) -> int:
        return CHUNKS if self._actors <= CHUNKS else 2 * self._actors

    def _load(self, clients: Clients, indices: list[int]) -> np.ndarray:
        """Lazy clients are never built here. The first time, an actor builds one only to count its rows."""

        def count(part: np.ndarray) -> None:
            clients.sizes[part] = self._call(_Station.sizes, [], clients.purpose, part.tolist())

        if clients.is_lazy and len(unknown := np.array(indices)[clients.sizes[indices] == 0]):
            parts = max(min(self._actors, len(unknown)), math.ceil(len(unknown) / clients.loaded_at_once))
            self._spread(count, np.array_split(unknown, parts))
        return clients.sizes[indices]

    def _branches(self, purpose: str, chunks: list[list[int]], returns_rows: bool = False) -> list[range]:
        """Of these chunks of clients, those that each call takes."""
        job, sizes = self._job, self._job.populations[purpose].sizes
        vectors = (returns_rows + job.pipeline.local.vectors_per_client) * max(map(len, chunks), default=0)
        longest = _CALL_BYTES // (vectors * job.view.size * job.view.dtype.itemsize) if vectors else None
        return branches([sum(map(sizes.item, clients)) for clients in chunks], self._actors, longest)

    def _as_sent(self, chunks: Sequence[list[Task]]) -> list[list[Any]]:
        return [[replace(task, start=self._stored_model(task.start)) for task in tasks] for tasks in chunks]

    def _stored_model(self, model: Snapshot) -> Any:
        if model not in self._models:
            self._models[model] = self._pool.store(model, "the model")
        return self._models[model]

    def _spread[Value](self, work: Callable[[Any], Value], items: Sequence[Any]) -> list[Value]:
        pool = self._pool
        if not self._job.classifies:  # a callback may have changed what the loss reads, such as an annealed weight
            parcel = packed(self._job.loss, "the loss")
            if (contents := [parcel.pickled, *map(bytes, parcel.buffers)]) != self._loss_as_sent:
                self._stored["loss"], self._loss_as_sent = pool.store(self._job.loss, "the loss"), contents
        return pool.lanes.map(lambda _, item: work(item), items)

    def _call(self, method: Callable[..., Any], models: list[Resident], *arguments: Any) -> Any:
        pool, stored = self._connected, self._stored
        assert pool, "a call outlived its run"
        call = partial(_at_station, stored["station"], stored.get("loss"), method, *arguments)  # type: ignore[arg-type]
        return pool.call(call, [*stored.values(), *models], "a client's state")


@dataclass
class _Station:
    """One run's engine on one actor."""

    job: Job
    path: Path

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self.job, self.path)

    def open(self) -> None:
        _ = self._engine

    def sizes(self, purpose: str, clients: list[int]) -> np.ndarray:
        return self.job.populations[purpose].load(clients)

    def train(self, chunks: list[list[Task]], reduce: Reduce | None) -> Delivery:
        self.job.train.load([task.client for task in chain(*chunks)])
        return self._engine.train_chunks(chunks, reduce)

    def ask(self, chunks: list[list[Task]]) -> list[Answer]:
        self.job.train.load([task.client for task in chain(*chunks)])
        return self._engine.ask_chunks(chunks)

    def score(self, model: Snapshot, chunks: list[Sitting], request: Request) -> list[Scores]:
        self.job.populations[request.purpose].load([client for each in chunks for client in each.clients])
        return self._engine.score_chunks(model, chunks, request)


def _at_station[Value](station: _Station, loss: Loss | None, method: Callable[..., Value], *arguments: Any) -> Value:
    if loss is not None:
        vars(station.job)["loss"] = loss  # in place, since the engine's worker holds the job
    return method(station, *arguments)


def _members(chunks: Sequence[list[Task]]) -> list[list[int]]:
    return [[task.client for task in tasks] for tasks in chunks]


def _starts(chunks: list[list[Any]]) -> list[Resident]:
    return [task.start for task in chain(*chunks)]


def _as_rows(tasks: Sequence[Task], reports: list[Report], rows: np.ndarray) -> np.ndarray:
    return rows
