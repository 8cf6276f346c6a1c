"""The actors that this process's runs share. Any of them can make any call, so a lost one costs only time."""

import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import count
from queue import Empty, LifoQueue
from typing import Any
from weakref import WeakValueDictionary

import ray
import torch
from ray.exceptions import GetTimeoutError, RayError

from fedweave.core.cores import Cores, available_cores
from fedweave.core.errors import TrainingError
from fedweave.runtimes.ray.actor import Actor, Reply, resident
from fedweave.runtimes.ray.connection import connected
from fedweave.runtimes.ray.parcels import Parcel, packed

_MOST_LOSSES = 4  # of actors to one call, which is then taken to be what kills them
_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 120


@dataclass(eq=False)
class Resident:
    """A value in Ray's store, for as long as this handle lives. In a call it turns into the actor's copy."""

    key: int
    reference: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return resident, (self.key,)


@dataclass(eq=False)
class _Member:
    actor: Any
    started: Any
    """Ray's reference to its first answer, until that has been read."""
    holds: set[int] = field(default_factory=set)


class Pool:
    """Up to `size` actors, which start as calls need them. Calls block, and may come from any thread."""

    def __init__(self, size: int, environment: dict[str, str]) -> None:
        self.size, self.threads = size, ThreadPoolExecutor(size, "fedweave-ray")
        self.lanes = Cores(size, self.threads)
        """One for each actor, to wait for it."""
        self._kind: Any = ray.remote(num_cpus=1)(Actor)
        self._arguments = version("fedweave"), environment, torch.get_default_dtype()
        self._members, self._idle = set[_Member](), LifoQueue[_Member]()
        self._stored, self._keys = WeakValueDictionary[int, Resident](), count()
        self._lock, self._callers, self._false_starts = threading.Lock(), 0, 0
        self._is_closed, self._last_reply = False, time.monotonic()

    def store(self, value: Any, what: str) -> Resident:
        """It crosses to each machine once, when a call there first needs it."""
        stored = Resident(next(self._keys), ray.put(packed(value, what)))
        self._stored[stored.key] = stored
        return stored

    def call[Value](self, function: Callable[[], Value], needs: Iterable[Resident], what: str) -> Value:
        """`function()` on an actor. It `needs` the stored values that it refers to, and must be safe to repeat."""
        parcel, needed = packed(function, what), set(needs)
        with self._lock:
            self._callers += 1
        try:
            reply = self._until_answered(parcel, needed)
        finally:
            with self._lock:
                self._callers -= 1
        if reply.value is None:
            error = TrainingError(reply.problem)
            error.add_note(f"On the actor:\n{reply.trace}")
            raise error
        value, warned = reply.value.opened()
        for message, category in warned:
            warnings.warn(message, category, stacklevel=2)
        return value

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for member in list(self._members):
            ray.kill(member.actor)
        self.threads.shutdown(cancel_futures=True)

    def _until_answered(self, call: Parcel, needs: set[Resident]) -> Reply:
        losses = 0
        while True:
            member, is_to_blame = self._take(), False
            try:
                if member.started or losses:  # a lost machine leaves many dead actors, and no call killed those
                    self._get(member.started or member.actor.is_up.remote())
                member.started, is_to_blame = None, True
                reply = self._ask(member, call, needs)
            except RayError as error:
                losses += is_to_blame
                self._lose(member, error, losses)
            except BaseException:
                self._idle.put(member)
                raise
            else:
                self._false_starts, self._last_reply = 0, time.monotonic()
                self._idle.put(member)
                return reply

    def _ask(self, member: _Member, call: Parcel, needs: set[Resident]) -> Reply:
        kept = member.holds = {key for key in member.holds if key in self._stored}
        new = {each.key: each.reference for each in needs if each.key not in kept}
        reply: Reply = self._get(member.actor.run.remote(call, kept, list(new), *new.values()))
        if reply.value:
            member.holds = kept | new.keys()
        return reply

    def _take(self) -> _Member:
        since = time.monotonic()
        while True:
            with self._lock:
                self._require_open()
                if len(self._members) < min(self.size, self._callers):
                    self._start()
                is_stuck = time.monotonic() - max(since, self._last_reply) > _PATIENCE_SECONDS
                if is_stuck := is_stuck and all(each.started for each in self._members):
                    self._last_reply = time.monotonic()
            if is_stuck:
                warnings.warn("still waiting for a free CPU on the Ray cluster; see `ray status`", stacklevel=2)
            with suppress(Empty):
                return self._idle.get(timeout=_POLL_SECONDS)

    def _start(self) -> None:
        """Nothing waits for it in particular, since the cluster may have no room for it."""
        actor = self._kind.remote(*self._arguments)
        self._members.add(member := _Member(actor, actor.is_up.remote()))
        member.started.future().add_done_callback(lambda _: self._idle.put(member))

    def _lose(self, member: _Member, error: RayError, losses: int) -> None:
        with self._lock:
            self._require_open()
            self._members.remove(member)
            self._false_starts += bool(member.started)
        ray.kill(member.actor)  # it may only be out of reach
        if self._false_starts > self.size + _MOST_LOSSES:
            raise TrainingError(f"Ray's actors do not start; every machine needs this fedweave: {error}") from error
        if losses >= _MOST_LOSSES:
            raise TrainingError(f"{losses} Ray actors in turn died on the same work: {error}") from error
        warnings.warn("a Ray actor was lost, so another does its work", stacklevel=2)

    def _get(self, reference: Any) -> Any:
        while True:
            self._require_open()
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=_POLL_SECONDS)

    def _require_open(self) -> None:
        if self._is_closed:
            raise TrainingError("the run was stopped")


class _Sharing:
    """A pool takes the cluster's cores, so a second one would wait for ever."""

    def __init__(self) -> None:
        self._lock, self._users, self._open = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self, address: str, workers: int | None) -> Iterator[Pool]:
        with self._lock, ExitStack() as stack:
            if not self._users:
                environment = stack.enter_context(connected(address, workers or available_cores()))
                size = workers or max(int(ray.cluster_resources().get("CPU", 0)), 1)
                self._pool = stack.enter_context(closing(Pool(size, environment)))
                self._open = stack.pop_all()
            self._users += 1
        try:
            yield self._pool
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    del self._pool
                    self._open.close()


shared_pool = _Sharing()
"""The first to enter it connects, and the last to leave stops what was started."""
