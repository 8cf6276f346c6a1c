"""A general worker in a process of its own, which has its own GIL and its own global generators."""

import pickle
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch
from loky.backend import get_context
from torch import Tensor

from fedweave.core.cores import use_cores
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Answer, Report, Task
from fedweave.engine.general.transfer import Shared, dumps
from fedweave.engine.general.worker import GeneralWorker
from fedweave.engine.scoring import Request, Scores


class ChildFailed(Exception):
    """The child died or could not do the work, for the reason given."""


class Child:
    """The parent's end. loky starts a fresh interpreter, with no fork and no import of the user's script."""

    def __init__(self, job: Shared) -> None:
        context = get_context("loky")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, job, torch.get_default_dtype()), daemon=True)
        self._process.start()
        other_end.close()
        self.started = False
        self._sent: dict[int, Snapshot] = {}
        self.loss: bytes | None = None
        """The pickled loss as it is now, if it can change."""
        self._sent_loss: bytes | None = None

    def poll(self) -> bool:
        """Whether it is ready for work."""
        if not self.started and self._pipe.poll():
            self._exchange(None)
            self.started = True
        return self.started

    def train(self, tasks: Sequence[Task], out: Tensor) -> list[Report]:
        return self._exchange((*self._keyed("train", tasks), out.shape), out)

    def ask(self, tasks: Sequence[Task]) -> list[Answer]:
        return self._exchange((*self._keyed("ask", tasks), None))

    def evaluate(self, model: Snapshot, clients: Sequence[int], states: Sequence[Any], request: Request) -> Scores:
        return self._exchange((self._new([model]), "evaluate", id(model), clients, states, request))

    def close(self) -> None:
        self._process.terminate()
        self._process.join()

    def _keyed(self, action: str, tasks: Sequence[Task]) -> tuple[Any, ...]:
        keyed = [replace(task, start=id(task.start)) for task in tasks]  # type: ignore[arg-type]
        return self._new([task.start for task in tasks]), action, keyed

    def _new(self, models: Sequence[Snapshot]) -> dict[int, Snapshot | None]:
        """The models by key, with `None` for those that the child still has from the last request."""
        known, self._sent = self._sent, {id(model): model for model in models}
        return {key: None if key in known else model for key, model in self._sent.items()}

    def _exchange(self, request: Any, out: Tensor | None = None) -> Any:
        try:
            if request is not None:
                self._pipe.send_bytes(dumps((None if self.loss == self._sent_loss else self.loss, *request)))
                self._sent_loss = self.loss
            failure, reply = pickle.loads(self._pipe.recv_bytes())
            if out is not None and not failure:
                self._pipe.recv_bytes_into(out.view(-1).numpy())
        except (EOFError, OSError) as error:
            raise ChildFailed("it died") from error
        except (TypeError, pickle.PickleError) as error:
            raise ChildFailed(f"a client's state cannot be sent to it: {error}") from error
        if failure:
            raise ChildFailed(failure)
        return reply


def _serve(pipe: Connection, job: Shared, default_dtype: torch.dtype) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and ends its children
    torch.set_default_dtype(default_dtype)
    with use_cores(1), suppress(EOFError, ConnectionError):
        try:
            _answer(pipe, GeneralWorker(job.load()))
        except EOFError, ConnectionError:
            raise
        except Exception as error:
            pipe.send_bytes(dumps((f"{type(error).__name__}: {error}", None)))


def _answer(pipe: Connection, worker: GeneralWorker) -> None:
    pipe.send_bytes(dumps((None, None)))
    models: dict[int, Snapshot] = {}
    while True:
        loss, sent, action, *arguments = pickle.loads(pipe.recv_bytes())
        if loss:
            worker.job = replace(worker.job, loss=pickle.loads(loss))
        models = {key: model or models[key] for key, model in sent.items()}
        if action == "evaluate":
            key, clients, states, request = arguments
            worker.job.populations[request.purpose].load(clients)
            pipe.send_bytes(dumps((None, worker.evaluate(models[key], clients, states, request))))
            continue
        tasks, shape = [replace(task, start=models[task.start]) for task in arguments[0]], arguments[1]
        worker.job.train.load([task.client for task in tasks])
        if action == "ask":
            pipe.send_bytes(dumps((None, worker.ask(tasks))))
        else:
            out = torch.empty(shape, dtype=worker.job.view.dtype)
            pipe.send_bytes(dumps((None, worker.train(tasks, out))))
            pipe.send_bytes(out.view(-1).numpy().data)
