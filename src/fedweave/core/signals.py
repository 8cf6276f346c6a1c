"""Hearing the signals that stop a run."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Ctrl-C, a scheduler's stop, and a closed terminal.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def hearing(handler: Callable[[int, Any], None]) -> Iterator[dict[int, Any]]:
    """Gives the handlers that it replaces for the while. Only the main thread can hear signals."""
    heard = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in heard if is_main}
    try:
        yield before
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def finishing(before_stopping: Callable[[], None]) -> Iterator[None]:
    """A first signal waits for the end of the block and for `before_stopping`. A second does not."""
    heard: list[int] = []

    def note(number: int, _: Any) -> None:
        heard.append(number)
        if len(heard) > 1:
            signal.signal(number, before[number])
            signal.raise_signal(number)

    with hearing(note) as before:
        yield
        if heard:
            before_stopping()
    if heard:
        signal.raise_signal(heard[0])


@contextmanager
def deaf_children() -> Iterator[None]:
    """Programs that start meanwhile outlive a signal to the whole job, so that the run can finish its round on them."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
