"""Timing rounds and watching memory, in the same way for every system."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

import psutil

_SAMPLE_SECONDS, _IDLE_SECONDS, _MOST_WAIT_SECONDS = 0.1, 0.1, 30


class Stopwatch:
    """Call it at the end of each round.

    After an untimed round it waits for the system's other processes to fall idle, so that none is still starting
    when the timing begins. Reading PSS takes milliseconds of a core, so memory is sampled only up to then, and once
    more after the last round. Where a system's processes each have a stopwatch, one `watches`, and the rest wait
    for it at the `barrier`.
    """

    def __init__(
        self, untimed: int, rounds: int, barrier: Callable[[], object] = lambda: None, watches: bool = True
    ) -> None:
        self.seconds: list[float] = []
        self.peak_bytes = 0
        self._untimed, self._rounds, self._barrier, self._watches, self._done = untimed, rounds, barrier, watches, 0
        self._root = psutil.Process(int(os.environ.get("BENCHMARK_ROOT", os.getpid())))
        self._start, self._timing = time.perf_counter(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def __call__(self, *_: object) -> None:
        self._done += 1
        if self._done > self._untimed:
            self.seconds.append(time.perf_counter() - self._start)
        else:
            if self._watches:
                self._wait_until_idle()
            if self._done == self._untimed:
                self._timing.set()
                self._watcher.join()
            self._barrier()
        if self._done == self._rounds:
            if self._watches:
                self._sample()
            self._barrier()
        self._start = time.perf_counter()

    def _watch(self) -> None:
        while self._watches and not self._timing.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        def held(process: psutil.Process) -> int:
            return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss

        self.peak_bytes = max(self.peak_bytes, int(self._total(held)))

    def _wait_until_idle(self) -> None:
        def busy(process: psutil.Process) -> float:
            return 0 if process.pid == os.getpid() else sum(process.cpu_times()[:2])

        deadline, before = time.monotonic() + _MOST_WAIT_SECONDS, self._total(busy)
        while before and time.monotonic() < deadline:
            time.sleep(_IDLE_SECONDS)
            if (now := self._total(busy)) - before < _IDLE_SECONDS / 8:
                return
            before = now

    def _total(self, figure: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in (self._root, *self._root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += figure(process)
        return total
