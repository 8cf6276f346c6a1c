"""The runs of a comparison, and running them one after another."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedweave.core.errors import TrainingError
from fedweave.methods.method import Method
from fedweave.runtimes.callbacks import Callbacks
from fedweave.runtimes.result import Result
from fedweave.runtimes.settings import RunSettings
from fedweave.runtimes.setup import Setup
from fedweave.runtimes.simulator import Simulation
from fedweave.runtimes.training import Training


class Trial(NamedTuple):
    """One run of a comparison."""

    name: str
    setup: Setup
    method: Method
    settings: RunSettings
    folder: str
    """A name that no other has."""
    tunes: bool


Ending = tuple[Result, TrainingError | None]


class Attempt(NamedTuple):
    """A trial that has taken up its checkpoint, if it has one."""

    simulation: Training
    folder: Path | None
    finish: Callable[[], Ending]
    """Trains whatever rounds are left, and saves the run."""


Opener = Callable[[Trial], AbstractContextManager[Attempt]]
Runner = Callable[[Iterable[Trial]], Iterator[tuple[Trial, Ending]]]
"""Of trials that do not depend on each other. It gives them back in their order."""


@contextmanager
def opened(trial: Trial, parent: Path | None, on_round: Callbacks = None) -> Iterator[Attempt]:
    """A trial that has finished before takes no more than reading its checkpoint."""
    simulation, folder = Simulation(trial.setup, trial.method, trial.settings), parent and parent / trial.folder
    if folder:
        simulation.keep_checkpoints(folder)
    yield Attempt(simulation, folder, partial(finished, simulation, on_round))


def finished(simulation: Training, on_round: Callbacks) -> Ending:
    try:
        simulation.run(on_round)
    except TrainingError as error:
        return simulation.result(), error
    return simulation.result(), None


def in_turn(opener: Opener, trials: Iterable[Trial]) -> Iterator[tuple[Trial, Ending]]:
    for trial in trials:
        with opener(trial) as attempt:
            ending = attempt.finish()
        yield trial, ending
