"""Running many clients' programs up to where each must read a value, so that their operations can still be batched."""

import threading
from collections.abc import Callable, Sequence


class _Abandoned(BaseException):
    """Ends a program when another has failed."""


class Relay[Value]:
    """Each program has a thread, but only one runs at a time, and always in the same order."""

    def __init__(self, programs: Sequence[Callable[[], Value]]) -> None:
        self._programs, self._values = programs, dict[int, Value]()
        self._batons, self._back = [threading.Semaphore(0) for _ in programs], threading.Semaphore(0)
        self._error: BaseException | None = None
        self._is_over = False

    def run(self, between: Callable[[], None]) -> list[Value]:
        """`between` is called whenever every program waits or has ended."""
        places = range(len(self._programs))
        threads = [threading.Thread(target=self._follow, args=[at], daemon=True) for at in places]
        try:
            for thread in threads:
                thread.start()
            while unfinished := [at for at in places if at not in self._values]:
                for at in unfinished:
                    self._batons[at].release()
                    self._back.acquire()
                    if self._error:
                        raise self._error
                between()
        finally:
            self._is_over = True
            for baton, thread in zip(self._batons, threads, strict=True):
                baton.release()
                if thread.is_alive():
                    thread.join()
        return [self._values[at] for at in places]

    def wait(self, at: int) -> None:
        """Program number `at` calls this, and goes on after the next `between`."""
        self._back.release()
        self._take_baton(at)

    def _take_baton(self, at: int) -> None:
        if not self._is_over:
            self._batons[at].acquire()
        if self._is_over:
            raise _Abandoned

    def _follow(self, at: int) -> None:
        try:
            self._take_baton(at)
            self._values[at] = self._programs[at]()
        except BaseException as error:
            self._error = error
        self._back.release()
