"""Stopping a run without losing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fedweave.core.signals import hearing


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

    with hearing(stop):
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
            if status:
                save(status)
    if waiting:  # a study must not go on to its next run
        raise KeyboardInterrupt
