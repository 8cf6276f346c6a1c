"""The simulator: drives the server with the engine, on one machine."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl
import torch
from pydantic import Field
from torch import nn

from fedweave.core.cores import available_cores, use_cores
from fedweave.core.errors import ClientWarning, TrainingError, name_clients
from fedweave.core.flat import copy_model
from fedweave.core.randomness import derive, generator
from fedweave.core.server import Failure, Server, Step
from fedweave.core.settings import Settings
from fedweave.engine.clients import Population
from fedweave.engine.engine import Choice, Engine, Path
from fedweave.engine.job import Loss, prepare_job
from fedweave.methods.method import Method
from fedweave.methods.presets import DEFAULT_PRESET, preset
from fedweave.runtimes.metrics import METRICS, Scored, client_table, per_client, summarise

Round = dict[str, Any]
"""One row of the history."""

_FAILURES_IN_A_ROW = 10  # distinct clients; with small cohorts, a round may fail by bad luck alone


class RunSettings(Settings):
    """How long a simulation runs, and how it is measured."""

    rounds: int = Field(default=100, ge=1, description="Server steps.")
    seed: int = Field(
        default=0, ge=0, lt=2**63, description="Fixes cohorts, shuffles, dropout and, in a file, split and weights."
    )
    eval_every: int = Field(default=1, ge=1, description="Evaluate every this many rounds, and after the last.")
    eval_clients: int | None = Field(
        default=None, ge=1, description="Evaluate a fixed sample of this many clients, but all after the last round."
    )
    workers: int | None = Field(default=None, ge=1, description="Cores to use. Default: all that the process may.")
    engine: Path = Field(default="auto", description="`compiled`, `general`, or `auto` for compiled where possible.")


@dataclass(frozen=True)
class Result:
    model: nn.Module
    """A trained copy. The caller's model is untouched."""
    history: pl.DataFrame
    """A row per round."""
    clients: pl.DataFrame
    """A row per client, with its scores at the last evaluation."""
    failures: list[Failure]
    """The updates that were left out."""
    engine: Choice
    epsilon: float | None = None
    """The privacy spent, or `None` for a run that is not private."""


def simulate(
    model: nn.Module,
    train: Population,
    test: Population | None = None,
    *,
    method: Method | str = DEFAULT_PRESET,
    rounds: int = 100,
    seed: int = 0,
    loss: Loss | None = None,
    eval_every: int = 1,
    eval_clients: int | None = None,
    workers: int | None = None,
    engine: Path = "auto",
    on_round: Callable[[Round], None] | None = None,
) -> Result:
    """Train a copy of `model` over simulated clients.

    Args:
        train, test: one entry per client, each an `(x, y)` pair or a torch `Dataset`. A dict names its clients.
        method: a `Method`, or a preset's name.
        loss: any function of (output, target) that returns the batch's mean. Default: cross-entropy.
        on_round: called with each new row of the history.
        rounds, seed, eval_every, eval_clients, workers, engine: see `RunSettings`.

    Raises:
        ValueError: a setting or a client's data is refused, before any training.
        TrainingError: every client fails, or the model, loss or data raises an error.
    """
    settings = RunSettings(
        rounds=rounds, seed=seed, eval_every=eval_every, eval_clients=eval_clients, workers=workers, engine=engine
    )
    simulation = Simulation(model, train, test, method, settings, loss)
    simulation.run(on_round)
    return simulation.result()


class Simulation:
    """One run. If `run` is cut short, `result` still holds every finished round."""

    def __init__(
        self,
        model: nn.Module,
        train: Population,
        test: Population | None,
        method: Method | str,
        settings: RunSettings,
        loss: Loss | None = None,
    ) -> None:
        if not isinstance(method, Method | str):
            raise ValueError(f"method must be a Method or a preset's name, not {method!r}")
        pipeline = (preset(method) if isinstance(method, str) else method).pipeline()
        self._settings = settings
        self.workers = settings.workers or available_cores()
        with _plain_torch(), use_cores(1):
            self._job = job = prepare_job(model, pipeline, train, test, loss)
            self._engine = Engine(job, settings.engine)
            self._server = Server(pipeline, job.view.read(model), job.view.groups, job.train.sizes, settings.seed)
        self.engine = self._engine.choice
        self.history: list[Round] = []
        self._model = self._server.state.model
        self._failures: list[Failure] = []
        self._failing: dict[int, Failure] = {}
        self._scored: Scored | None = None
        self._unscorable: set[int] = set()
        for clients in (job.train, job.test):
            if clients and (empty := np.flatnonzero(clients.sizes == 0).tolist()):
                _warn(f"{clients.describe(empty)}: no rows, so skipped")
        self._tested = self._sampled = np.flatnonzero(job.test.sizes if job.test else [])
        if settings.eval_clients:
            self._sampled = np.sort(
                generator(settings.seed, "tested").permutation(self._tested)[: settings.eval_clients]
            )

    def run(self, on_round: Callable[[Round], None] | None = None) -> None:
        with _plain_torch(), use_cores(self.workers), closing(self._engine):
            while len(self.history) < self._settings.rounds:
                row = self._round()
                self.history.append(row)
                self._model = self._server.state.model
                if on_round:
                    on_round(dict(row))

    def result(self) -> Result:
        job, model = self._job, copy_model(self._job.model)
        job.view.write(self._model, model)
        history = pl.DataFrame(self.history or {"round": [], "seconds": []}, infer_schema_length=None)
        history = history.cast({name: pl.Float64 for name, kind in history.schema.items() if kind == pl.Null})
        clients = client_table(job.train, job.test, self._scored, self._failures)
        return Result(model, history, clients, self._failures, self.engine)

    def _round(self) -> Round:
        start, server = time.perf_counter(), self._server
        while not server.ready:
            if not (tasks := server.dispatch()):
                raise TrainingError(f"round {len(self.history) + 1}: the schedule starts no client and is not ready")
            server.receive(self._engine.train(tasks))
        step = server.step()
        self._note_failures(step)
        figures = {"clients": len(step.clients), "failed": len(step.failures)} | step.figures
        tested = self._evaluate(step.round) if self._job.test else {}
        return {"round": step.round, "seconds": time.perf_counter() - start} | tested | figures

    def _note_failures(self, step: Step) -> None:
        self._failures += step.failures
        self._failing = {} if step.clients else self._failing | {failure.client: failure for failure in step.failures}
        hopeless = len(self._failing) >= min(_FAILURES_IN_A_ROW, int(np.count_nonzero(self._job.train.sizes)))
        untrained = step.round == self._settings.rounds and not any(row["clients"] for row in self.history)
        if self._failing and (hopeless or untrained):
            causes = "; ".join(self._causes(list(self._failing.values())))
            advice = ". Lower the learning rates, or standardise the features" if "diverged" in causes else ""
            raise TrainingError(f"round {step.round}: every client failed: {causes}{advice}")
        for cause in self._causes(step.failures):
            _warn(f"round {step.round}: left out {cause}")

    def _causes(self, failures: list[Failure]) -> Iterator[str]:
        ordered = sorted(failures, key=lambda failure: (failure.reason, failure.client))
        for reason, same in groupby(ordered, key=lambda failure: failure.reason):
            yield f"{name_clients([self._job.train.names[failure.client] for failure in same])} ({reason})"

    def _evaluate(self, round_: int) -> dict[str, float | None]:
        settings, test = self._settings, self._job.test
        assert test
        if round_ % settings.eval_every and round_ < settings.rounds:
            return dict.fromkeys(METRICS)
        clients = self._tested if round_ == settings.rounds else self._sampled
        scores = self._engine.evaluate(self._server.state.model, clients, derive(settings.seed, "test", round_))
        losses, accuracies = per_client(scores, test.sizes[clients])
        if new := sorted(set(clients[~np.isfinite(losses)].tolist()) - self._unscorable):
            _warn(f"round {round_}, {test.describe(new)}: the loss is not finite, and is left out of test_loss")
            self._unscorable.update(new)
        self._scored = Scored(clients, losses, accuracies)
        return summarise(losses, accuracies)


@contextmanager
def _plain_torch() -> Iterator[None]:
    """The caller's modes hold for its own thread alone, so they would make results depend on who trains a client."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


def _warn(message: str) -> None:
    warnings.warn(message, ClientWarning, stacklevel=2)
