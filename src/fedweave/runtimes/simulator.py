"""The simulator: drives the server with the engine and a virtual clock, on one machine."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from torch import nn

from fedweave.core.aggregation import with_notes
from fedweave.core.conflict import LAYER_COLUMN
from fedweave.core.cores import available_cores, use_cores
from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.parts import Need
from fedweave.core.server import Failure, Server, Step
from fedweave.engine.augmenting import Augmentation
from fedweave.engine.clients import Population
from fedweave.engine.engine import Choice, Engine, Path
from fedweave.engine.job import Loss, prepare_job
from fedweave.engine.replay.model import ModelReplay
from fedweave.methods.method import Method
from fedweave.methods.presets import DEFAULT_PRESET, preset
from fedweave.runtimes.clock import Clock
from fedweave.runtimes.evaluation import CLASS_COLUMN, Evaluation
from fedweave.runtimes.metrics import METRICS, Scored, client_table, merit, trip_bytes
from fedweave.runtimes.personal import PersonalModels, states_by_test_client, trained_copy
from fedweave.runtimes.setbacks import Setbacks, warn
from fedweave.runtimes.settings import RunSettings
from fedweave.runtimes.timeline import Timeline

Round = dict[str, Any]
"""One row of the history."""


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
    unfinished: int
    """The trips that were still in flight, or waiting in the buffer, at the end."""
    personal: Mapping[Any, nn.Module]
    """By client, its own model, under a method that keeps them."""
    round: int
    """The round after which `model` is: the last, unless it was chosen on validation data."""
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
    augment: Augmentation | None = None,
    clock: Clock | None = None,
    eval_every: int = 1,
    eval_clients: int | None = None,
    target_accuracy: float | None = None,
    tail: float = 0.1,
    measure_conflict: bool = False,
    workers: int | None = None,
    engine: Path = "auto",
    on_round: Callable[[Round], None] | None = None,
) -> Result:
    """Train a copy of `model` over simulated clients.

    Args:
        train, test: one entry per client, each an `(x, y)` pair or a torch `Dataset`. A dict names its clients.
            The entries of `LazyClients`, or of another sequence that is no list or tuple, are read as needed.
        method: a `Method`, or a preset's name.
        loss: any function of (output, target) that returns the batch's mean. Default: cross-entropy.
        augment: changes training batches: an `Augment`, or any function of (inputs, NumPy generator).
        clock: how long clients take. Default: half-normal durations, and no client slower than another.
        on_round: called with each new row of the history.
        rounds, seed, eval_every, eval_clients, target_accuracy, tail, measure_conflict, workers, engine: see
            `RunSettings`.

    Raises:
        ValueError: a setting or a client's data is refused, before any training.
        TrainingError: every client fails, or the model, loss or data raises an error.
    """
    settings = RunSettings(
        rounds=rounds,
        seed=seed,
        clock=Clock() if clock is None else clock,
        eval_every=eval_every,
        eval_clients=eval_clients,
        target_accuracy=target_accuracy,
        tail=tail,
        measure_conflict=measure_conflict,
        workers=workers,
        engine=engine,
    )
    simulation = Simulation(model, train, test, method, settings, loss, augment=augment)
    simulation.run(on_round)
    return simulation.result()


def method_of(method: Method | str) -> Method:
    if not isinstance(method, Method | str):
        raise ValueError(f"method must be a Method or a preset's name, not {method!r}")
    return preset(method) if isinstance(method, str) else method


def _check_for_leaving_out(settings: RunSettings, method: Method) -> None:
    if settings.eval_clients:
        raise ValueError("rounds are compared on all source domains, so leaving a domain out takes no eval_clients")
    if settings.clock.slowness or getattr(method.schedule, "delays", None):
        raise ValueError("slowness and delays name clients by index, and leaving a domain out shifts those indices")


class _Kept(NamedTuple):
    """What the result is made of."""

    round: int
    model: Snapshot
    scored: Scored | None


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
        classes: Sequence[object] | None = None,
        augment: Augmentation | None = None,
        validates: bool = False,
    ) -> None:
        """`classes` names the labels 0, 1, ... for the clock and the history.

        With `validates`, `test` is validation data: it scores the global model, and the best round's is the result.
        """
        if settings.target_accuracy and test is None:
            raise ValueError("target_accuracy needs test data")
        if validates:
            _check_for_leaving_out(settings, method_of(method))
        self._settings, self.workers = settings, settings.workers or available_cores()
        with _plain_torch(), use_cores(1):
            pipeline = method_of(method).pipeline(settings.measure_conflict)
            self._job = job = prepare_job(model, pipeline, train, test, loss, augment, settings.seed)
            self.schedule, classes = job.pipeline.schedule, classes or range(job.classes)
            self.late = settings.clock.late.holders(job.train, classes) if settings.clock.late else []
            self._slowness = settings.clock.slowness_of(len(job.train.names), self.late, settings.seed)
            replay = ModelReplay(job) if job.pipeline.needs(Need.REPLAY) else None
            self._engine, first = Engine(job, settings.engine), job.view.read(job.model)
        population = job.train.has_data, settings.seed, self._slowness
        self._server = Server(job.pipeline, first, job.view.layers, *population, replay, settings.rounds)
        self._kept, self._validates = _Kept(0, first, None), validates
        self._timeline = Timeline(settings.clock, self._slowness, settings.seed)
        self._setbacks = Setbacks(job.train, self._server.state, bool(job.pipeline.screens))
        self._states = {} if validates else self._server.state.clients
        self._evaluation = job.test and Evaluation(
            self._engine, job.test, classes, settings, states_by_test_client(job, self._states)
        )
        self._trip_bytes = trip_bytes(first, job.pipeline.upload)
        self.engine, self.model = self._engine.choice, job.model
        self.history: list[Round] = []
        for clients in (job.train, job.test):
            if clients and (empty := np.flatnonzero(~clients.has_data).tolist()):
                warn(f"{clients.describe(empty)}: no rows, so skipped")

    def run(self, on_round: Callable[[Round], None] | None = None) -> None:
        with _plain_torch(), use_cores(self.workers), closing(self._engine):
            while not self._is_over():
                row = self._round()
                self.history.append(row)
                self._keep(row)
                if on_round:
                    on_round(dict(row))

    def result(self) -> Result:
        job, kept, state, failures = self._job, self._kept, self._server.state, self._setbacks.failures
        history = pl.DataFrame(self.history or {"round": [], "seconds": []}, infer_schema_length=None)
        history = history.cast({name: pl.Float64 for name, kind in history.schema.items() if kind == pl.Null})
        history = history.select(
            sorted(history.columns, key=lambda name: name.startswith((CLASS_COLUMN, LAYER_COLUMN)))
        )
        clients = client_table(job.train, job.test, kept.scored, failures, self._slowness, self._setbacks.updates)
        model, personal = trained_copy(job, kept.model), PersonalModels(job, kept.model, self._states)
        unfinished = len(state.in_flight) + len(state.buffered)
        return Result(model, history, clients, failures, self.engine, unfinished, personal, kept.round)

    def _keep(self, row: Round) -> None:
        if self._validates and self._kept.round and merit(row) < merit(self.history[self._kept.round - 1]):
            return
        self._kept = _Kept(
            row["round"], self._server.state.model, self._evaluation.latest if self._evaluation else None
        )

    def _is_over(self) -> bool:
        accuracy = self.history[-1].get("accuracy") if self.history else None
        return len(self.history) >= self._settings.rounds or self._settings.reached(accuracy)

    def _round(self) -> Round:
        start, server = time.perf_counter(), self._server
        self._fill_buffer()
        while tasks := server.awaited:  # clients train only now, all together, and never if they are cancelled
            self._setbacks.trained(len(tasks), server.receive(self._engine.train(tasks)))
            self._fill_buffer()
        step = server.step()
        self._timeline.after_step(step.round, server.state.in_flight)
        self._setbacks.stepped(step, step.round == self._settings.rounds)
        tested = self._evaluation(server.state.model, step.round) if self._evaluation else {}
        row = {"round": step.round, "seconds": time.perf_counter() - start} | tested | self._figures(step)
        return with_notes(row, step.figures, METRICS)

    def _fill_buffer(self) -> None:
        """Until the server is ready, and has heard whatever it asks of the step's clients."""
        self._pass_time()
        while tasks := self._server.unasked:
            self._setbacks.asked(len(tasks), self._server.hear(self._engine.ask(tasks)))
            self._pass_time()
        self._server.brief()

    def _pass_time(self) -> None:
        server, timeline, round_ = self._server, self._timeline, len(self.history) + 1
        while not server.ready:
            timeline.start(server.dispatch())
            if timeline:
                number, returned = timeline.advance()
                (server.arrive if returned else server.lose)(number)
                self._setbacks.ended(number, returned)
            elif not server.ready:
                raise TrainingError(f"round {round_}: the schedule starts no client and is not ready")

    def _figures(self, step: Step) -> Round:
        state, (down, up), staleness = self._server.state, self._trip_bytes, [task.staleness for task in step.tasks]
        return {
            "clients": len(step.tasks),
            "failed": len(step.failures),
            "lost": step.lost,
            "discarded": step.discarded,
            "virtual_time": self._timeline.now,
            "trips": state.trips,
            "bytes_sent": state.trips * down + state.uploads * up + state.extra_bytes,
            "staleness": sum(staleness) / len(staleness) if staleness else None,
            "staleness_max": max(staleness, default=None),
        }


@contextmanager
def _plain_torch() -> Iterator[None]:
    """The caller's modes hold for its own thread alone, so they would make results depend on who trains a client."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield
