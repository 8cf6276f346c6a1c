"""Stopping a run without losing it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Ctrl-C, a scheduler's stop, and a closed terminal.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def saving(save: Callable[[str], None]) -> Iterator[None]:
    """Calls `save` with the status, however the work ends, unless it is refused with a `ValueError`.

    The first signal raises `KeyboardInterrupt`. Any other would only cut the saving short, so it waits.
    """
    status: str | None = "failed"
    is_working, waiting = True, False

    def stop(*_: object) -> None:
        nonlocal is_working, waiting
        was_working, is_working, waiting = is_working, False, True
        if was_working:
            raise KeyboardInterrupt

    heard = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {
        number: signal.signal(number, stop) for number in heard if threading.current_thread() is threading.main_thread()
    }
    try:
        yield
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    except ValueError:
        status = None
        raise
    finally:
        is_working = False
        try:
            if status:
                save(status)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    if waiting:  # a study must not go on to its next run
        raise KeyboardInterrupt
