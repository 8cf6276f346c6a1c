"""Stopping a run without losing it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

# Ctrl-C, a scheduler's stop, and a closed terminal.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopping:
    """While `allowed`, the first signal raises `KeyboardInterrupt`. Any other would only cut the saving short."""

    allowed = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        heard = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
        before = {number: signal.signal(number, self._stop) for number in heard}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _stop(self, *_: object) -> None:
        if self.allowed:
            self.allowed = False
            raise KeyboardInterrupt
