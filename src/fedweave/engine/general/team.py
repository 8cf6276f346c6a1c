"""The general path's workers: this process, and children that join once they are up."""

import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from fedweave.core.cores import Assist
from fedweave.engine.chunks import CHUNKS
from fedweave.engine.general.child import Child, ChildFailed
from fedweave.engine.general.transfer import Shared, dumps
from fedweave.engine.general.worker import GeneralWorker
from fedweave.engine.job import Job
from fedweave.engine.worker import Trainer

_PATIENCE_SECONDS = 0.25  # a job that is done by then would end before any child is up


class GeneralTeam:
    """Results do not depend on who does the work, so nothing waits for a child, and a lost one costs only time."""

    assist: Assist | None = None
    chunks = CHUNKS

    def __init__(self, job: Job) -> None:
        self._job = job
        self._own = GeneralWorker(job)
        self._own_lock, self._lock = threading.Lock(), threading.Lock()
        self._since = time.monotonic()
        self._children: dict[int, Child] = {}
        self._retired: dict[int, str] = {}
        self._folder: TemporaryDirectory[str] | None = None
        self._shared: Shared | None = None
        self._alone = False
        self._loss: bytes | None = None

    def ready(self, lane: int) -> bool:
        if self._alone or lane in self._retired or time.monotonic() - self._since < _PATIENCE_SECONDS:
            return False
        if lane in self._children and self._children[lane].started:
            return True
        with self._lock:
            try:
                return not self._alone and self._start(lane)
            except Exception as error:  # whatever a user's objects raise when pickled
                self._retired[lane], self._alone = str(error), self._shared is None
                return False

    def _start(self, lane: int) -> bool:
        if self._shared is None:
            self._folder = TemporaryDirectory(prefix="fedweave-", ignore_cleanup_errors=True)
            self._shared = Shared(self._job, Path(self._folder.name, "job"))
        if lane not in self._children:
            self._children[lane] = Child(self._shared)
        up = self._children[lane].poll()
        if all(child.started or other in self._retired for other, child in self._children.items()):
            self._forget_file()
        return up

    def _forget_file(self) -> None:
        """The file holds clients' data, so it goes as soon as it is mapped. A later child gets a new one."""
        if self._folder:
            self._folder.cleanup()
        self._shared = None

    def run[Result](self, lane: int, work: Callable[[Trainer], Result]) -> Result:
        if lane:
            try:
                self._children[lane].loss = self._current_loss()
                return work(self._children[lane])
            except ChildFailed as error:
                reason = str(error)
        # An error of the user's own comes up again here, with its traceback.
        with self._own_lock:
            result = work(self._own)
        if lane:
            self._retired[lane] = reason
        return result

    def _current_loss(self) -> bytes | None:
        """A callback may have changed what the loss reads, such as an annealed weight."""
        with self._lock:
            if self._loss is None and not self._job.classifies:
                try:
                    self._loss = dumps(self._job.loss)
                except Exception as error:
                    raise ChildFailed(f"the loss cannot be sent to it: {error}") from error
            return self._loss

    def close(self) -> None:
        self._own.cancelled = True
        with self._lock:
            self._alone = True
            for child in self._children.values():
                child.close()
            self._forget_file()

    def rest(self) -> None:
        """Ends a batch of work. Warns, once each, of the reasons why cores were lost."""
        self._loss = None
        for lane, reason in list(self._retired.items()):
            if reason:
                warnings.warn(f"a worker process is out, so training uses fewer cores: {reason}", stacklevel=2)
                self._retired[lane] = ""
