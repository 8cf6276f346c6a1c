"""Naming the clients that fail, and stopping a run that can get nowhere."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from fedweave.core.errors import ClientWarning, TrainingError, name_clients
from fedweave.core.server import Failure, Step
from fedweave.engine.clients import Clients

_FAILING_CLIENTS = 10  # with small cohorts, a round may fail by bad luck alone
_FAILED_REFILLS = 200
_LOST_IN_A_ROW = 10_000


def warn(message: str) -> None:
    warnings.warn(message, ClientWarning, stacklevel=2)


class Setbacks:
    def __init__(self, train: Clients) -> None:
        self.failures: list[Failure] = []
        self._names = train.names
        self._hopeless_at = min(_FAILING_CLIENTS, int(np.count_nonzero(train.has_data)))
        self._failing: dict[int, Failure] = {}
        """The clients that have failed since the last usable update."""
        self._refills = self._lost = self._all_lost = 0
        self._round_has_updates = self._run_has_updates = False

    def ended(self, returned: bool, round_: int) -> None:
        """Note the end of a trip."""
        self._lost = 0 if returned else self._lost + 1
        if self._lost >= _LOST_IN_A_ROW:
            raise TrainingError(f"round {round_}: {self._lost:,} trips in a row were lost; raise the clock's timeout")

    def trained(self, count: int, failures: list[Failure]) -> None:
        """Note the failures among `count` trained clients."""
        if len(failures) < count:
            self._failing, self._refills, self._round_has_updates = {}, 0, True
            return
        self._failing |= {failure.client: failure for failure in failures}
        self._refills += 1
        if len(self._failing) >= self._hopeless_at and not self._round_has_updates:
            raise self._stop(failures[0].round, "every client failed")
        if self._refills >= _FAILED_REFILLS:
            raise self._stop(failures[0].round, "the buffer cannot fill, since all other clients fail")

    def stepped(self, step: Step, is_last: bool) -> None:
        self.failures += step.failures
        self._all_lost += step.lost
        self._run_has_updates |= bool(step.tasks)
        self._refills, self._round_has_updates = 0, False
        if is_last and not self._run_has_updates:
            if self._failing:
                raise self._stop(step.round, "every client failed")
            cause = "every trip dropped out or timed out" if self._all_lost else "the delays outlast the run"
            raise TrainingError(f"round {step.round}: no update has arrived, since {cause}")
        for cause in self._causes(step.failures):
            warn(f"round {step.round}: left out {cause}")

    def _stop(self, round_: int, problem: str) -> TrainingError:
        causes = "; ".join(self._causes(self._failing.values()))
        advice = ". Lower the learning rates, or standardise the features" if "diverged" in causes else ""
        return TrainingError(f"round {round_}: {problem}: {causes}{advice}")

    def _causes(self, failures: Iterable[Failure]) -> Iterator[str]:
        ordered = sorted(set(failures), key=lambda failure: (failure.reason, failure.client))
        for reason, same in groupby(ordered, key=lambda failure: failure.reason):
            yield f"{name_clients([self._names[failure.client] for failure in same])} ({reason})"
