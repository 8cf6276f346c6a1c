"""Running a comparison's trials side by side on Ray.

Each is opened, checkpointed and saved here, as it would be without Ray. An actor only moves its progress on, a leg at a
time, so it needs none of this machine's files, and losing it loses one leg.
"""

import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from fedweave.runtimes.checkpoint import LEDGER, Checkpoints, Progress, Stored
from fedweave.runtimes.comparison.trials import Ending, Opener, Trial
from fedweave.runtimes.ray.pool import Pool, Resident
from fedweave.runtimes.simulator import Simulation
from fedweave.runtimes.training import Training

LEG_SECONDS = 60.0

_QUICK_SETUP_SECONDS = 3  # a leg that takes longer to prepare lasts longer in proportion
_POPULATIONS = ("train", "test", "validation", "unseen")
_WHAT = "a run's model, method, loss, metrics or data"


class _Leg(NamedTuple):
    progress: Progress
    built: dict[str, tuple[np.ndarray, np.ndarray]]
    """By purpose, the lazy clients that were built, and their sizes."""


@dataclass
class _Shipment:
    population: Any
    """Keeps its `id` from being reused."""
    resident: Resident


class SideBySide:
    """A `Runner`. A trial that must stay here spreads its cohorts instead."""

    def __init__(self, opener: Opener, pool: Pool, calls_back: bool) -> None:
        self._opener, self._pool, self._calls_back = opener, pool, calls_back
        self._shipments = WeakValueDictionary[int, _Shipment]()
        self._latest: dict[str, _Shipment] = {}

    def __call__(self, trials: Iterable[Trial]) -> Iterator[tuple[Trial, Ending]]:
        waiting, order, away = iter(trials), deque[_Journey](), dict[Future[_Leg | str], _Journey]()
        try:
            while True:
                journey = None
                if len(away) < self._pool.size and (trial := next(waiting, None)):
                    order.append(journey := self._begin(trial))
                elif away:
                    returned = wait(away, return_when=FIRST_COMPLETED).done.pop()
                    (journey := away.pop(returned)).take(returned.result())
                if journey is None:
                    return
                if journey.shipments and journey.can_travel:
                    away[self._send(journey)] = journey
                else:
                    journey.finish()
                while order and (ending := order[0].ending):
                    yield order.popleft().trial, ending
        finally:
            for journey in order:
                journey.close()

    def _begin(self, trial: Trial) -> _Journey:
        """Callbacks may read and stop any round. A ledger must have each release on disk before it is trained.

        A pickled model loses its parameters' hooks, which only a job carries.
        """
        has_hooks = any(parameter._backward_hooks for parameter in trial.setup.model.parameters())
        if self._calls_back or trial.method.is_differential or has_hooks:
            return _Journey(trial, self._opener)
        trial = trial._replace(settings=trial.settings.model_copy(update={"ray": None}))
        given = {name: own for name in _POPULATIONS if (own := getattr(trial.setup, name)) is not None}
        self._latest = {name: self._shipped(population) for name, population in given.items()}
        return _Journey(trial, self._opener, self._latest)

    def _shipped(self, population: Any) -> _Shipment:
        """Trials that have the same clients share one copy on each machine."""
        if not (found := self._shipments.get(id(population))):
            found = self._shipments[id(population)] = _Shipment(population, self._pool.store(population, _WHAT))
        return found

    def _send(self, journey: _Journey) -> Future[_Leg | str]:
        trial, simulation = journey.trial, journey.simulation
        residents: dict[str, Any] = {name: each.resident for name, each in journey.shipments.items()}
        settings = trial.settings.model_copy(update={"workers": 1, "engine": simulation.engine.path})
        sent = trial._replace(setup=replace(trial.setup, **residents), settings=settings)
        call = partial(_travel, sent, simulation.progress, LEG_SECONDS)
        return self._pool.threads.submit(self._pool.call, call, residents.values(), _WHAT)


class _Journey:
    """This machine's side of one trial."""

    def __init__(self, trial: Trial, opener: Opener, shipments: dict[str, _Shipment] | None = None) -> None:
        self.trial, self.shipments, self._open = trial, shipments or {}, ExitStack()
        self.simulation, self._folder, self._finish = self._open.enter_context(opener(trial))
        self.ending: Ending | None = None
        self._failure: str | None = None

    @property
    def can_travel(self) -> bool:
        return self._failure is None and not self.simulation.is_over

    def take(self, leg: _Leg | str) -> None:
        """A leg that failed is trained again here, where it fails with its traceback and keeps its last rounds."""
        if isinstance(leg, str):
            self._failure = leg
            return
        simulation = self.simulation
        _take_up(simulation, leg.progress)
        for purpose, (clients, sizes) in leg.built.items():
            simulation.job.populations[purpose].sizes[clients] = sizes
        if self._folder and not simulation.is_over:
            every = simulation.settings.checkpoint_every
            Checkpoints(self._folder, [simulation.job], simulation.identity, every, False).write(Stored([leg.progress]))

    def finish(self) -> None:
        self.ending = _, error = self._finish()
        self.close()
        if self._failure and not error:
            warnings.warn(
                f"{self.trial.name} ran on this machine, since it failed on Ray: {self._failure}", stacklevel=2
            )

    def close(self) -> None:
        self.shipments = {}
        self._open.close()


class _Paused(Exception):
    pass


def _travel(trial: Trial, progress: Progress, seconds: float) -> _Leg | str:
    """On an actor: trains for about `seconds`, or says why it cannot."""
    began = time.monotonic()
    with warnings.catch_warnings(action="ignore"):  # they were given when the trial was opened
        simulation = Simulation(trial.setup, trial.method, trial.settings)
    _take_up(simulation, progress)
    end = (now := time.monotonic()) + seconds * max(1, (now - began) / _QUICK_SETUP_SECONDS)

    def pause(_: object) -> None:
        if time.monotonic() >= end:
            raise _Paused

    try:
        simulation.run(pause)
    except _Paused:
        pass
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    lazy = {purpose: each.sizes for purpose, each in simulation.job.populations.items() if each.is_lazy}
    return _Leg(simulation.progress, {purpose: (own.nonzero()[0], own[own > 0]) for purpose, own in lazy.items()})


def _take_up(simulation: Training, progress: Progress) -> None:
    assert not simulation.safeguards.budget, "a trial that spends privacy stays with its ledger"
    simulation.take_up(progress, Path(LEDGER), "")
