"""Sharing work among cores in pieces that do not depend on how many cores there are."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

import loky
import numpy as np
import torch
from threadpoolctl import ThreadpoolController

Assist = Callable[[int, int], None]
"""Has a lane with no work left help a busy one, for a moment."""

_POLL_SECONDS = 0.02
_CURRENT: ContextVar[Cores | None] = ContextVar("cores", default=None)


def available_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    return loky.cpu_count()


@lru_cache(1)
def _libraries(modules: int) -> ThreadpoolController:
    """Searching the process for them takes milliseconds, and only an import adds any."""
    return ThreadpoolController()


class Cores:
    """One thread per core. Lane 0 is the caller's own thread."""

    def __init__(self, count: int, pool: ThreadPoolExecutor) -> None:
        self.count = count
        self._pool = pool

    def share[Item](
        self,
        work: Callable[[int, Item], None],
        items: Sequence[Item],
        ready: Callable[[int], bool] | None = None,
        assist: Assist | None = None,
    ) -> None:
        """Call `work(lane, item)` for every item, in order, on whichever lane is free and `ready`."""
        waiting, drained, busy = deque(items), threading.Event(), set[int]()

        def drain(lane: int) -> None:
            try:
                while waiting:
                    if lane and ready and not ready(lane):
                        drained.wait(_POLL_SECONDS)
                        continue
                    busy.add(lane)
                    try:
                        item = waiting.popleft()
                    except IndexError:
                        break
                    work(lane, item)
            finally:
                waiting.clear()  # after an error or Ctrl-C, the other lanes stop too
                busy.discard(lane)
                drained.set()
            while assist and (others := sorted(busy)):
                assist(lane, others[lane % len(others)])

        lanes = self.count if assist else min(self.count, len(items))
        helpers = [self._pool.submit(drain, lane) for lane in range(1, lanes)]
        drain(0)
        for helper in helpers:
            helper.result()

    def map[Item, Value](
        self,
        work: Callable[[int, Item], Value],
        items: Sequence[Item],
        ready: Callable[[int], bool] | None = None,
        assist: Assist | None = None,
    ) -> list[Value]:
        """As `share`, with the results in the items' order."""
        values: dict[int, Value] = {}
        self.share(lambda lane, at: values.update({at: work(lane, items[at])}), range(len(items)), ready, assist)
        return [values[at] for at in range(len(items))]


@contextmanager
def use_cores(count: int | None = None) -> Iterator[Cores]:
    """Own `count` cores, or join the caller that already does.

    Libraries are held to one thread meanwhile: their idle threads would spin on our cores, and their
    sums would depend on the thread count.
    """
    if (current := _CURRENT.get()) is not None and count is None:
        yield current
        return
    before = torch.get_num_threads()
    count = count or min(before, available_cores())
    with _libraries(len(sys.modules)).limit(limits=1, user_api="blas"), ThreadPoolExecutor(count, "fedweave") as pool:
        cores = Cores(count, pool)
        token = _CURRENT.set(cores)
        torch.set_num_threads(1)
        try:
            yield cores
        finally:
            torch.set_num_threads(before)
            _CURRENT.reset(token)


def on_all_cores[Item, Value](function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    """For work that releases the GIL. Of several errors, the first item's is raised."""
    with ThreadPoolExecutor(available_cores()) as pool:
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)


class TreeSum:
    """Adds numbered arrays along a fixed binary tree, so the result is the same in any order of arrival.

    It takes ownership of the arrays, and holds about log2(count) of them per thread at most.
    """

    total: np.ndarray

    def __init__(self, count: int) -> None:
        self._count = count
        self._waiting: dict[tuple[int, int], np.ndarray] = {}
        self._lock = threading.Lock()

    def add(self, index: int, term: np.ndarray, span: int = 1) -> None:
        """With `span`, a power of two that divides `index`, the term is the tree sum of that many from `index` on."""
        index //= span
        while span < self._count:
            if (index ^ 1) * span < self._count:
                with self._lock:
                    sibling = self._waiting.pop((span, index ^ 1), None)
                    if sibling is None:
                        self._waiting[span, index] = term
                        return
                term += sibling
            index, span = index // 2, span * 2
        self.total = term
