"""Testing the model during a run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedweave.core.flat import Snapshot
from fedweave.core.randomness import derive, generator
from fedweave.engine.clients import Clients
from fedweave.engine.engine import Engine
from fedweave.runtimes.metrics import METRICS, Scored, per_client, summarise
from fedweave.runtimes.setbacks import warn
from fedweave.runtimes.settings import RunSettings

CLASS_COLUMN = "accuracy_class_"

_MOST_CLASS_COLUMNS = 200
_LAZY_SAMPLE = 1000


class Evaluation:
    def __init__(
        self,
        engine: Engine,
        test: Clients,
        classes: Sequence[object],
        settings: RunSettings,
        states: Callable[[], Mapping[int, Any]] = dict,
    ) -> None:
        """`states` gives, by test client, the states of those that are scored on a personal model."""
        self._states = states
        self.latest: Scored | None = None
        self._engine, self._test, self._settings = engine, test, settings
        self._columns = [f"{CLASS_COLUMN}{name}" for name in classes] if len(classes) <= _MOST_CLASS_COLUMNS else []
        self._unscorable: set[int] = set()
        self._sampled = self._at_end = np.flatnonzero(test.has_data)
        if size := settings.eval_clients or (test.is_lazy and _LAZY_SAMPLE):
            self._sampled = np.sort(generator(settings.seed, "tested").permutation(self._sampled)[:size])
        if test.is_lazy:
            self._at_end = self._sampled

    def __call__(self, model: Snapshot, round_: int) -> dict[str, float | None]:
        """The history's columns, which are empty in a round that is not evaluated."""
        settings = self._settings
        if round_ % settings.eval_every and round_ < settings.rounds:
            return dict.fromkeys((*METRICS, *self._columns))
        if round_ < settings.rounds:
            figures = self._score(model, round_, self._sampled)
            if len(self._sampled) == len(self._at_end) or not settings.reached(figures["accuracy"]):
                return figures
        return self._score(model, round_, self._at_end)

    def _score(self, model: Snapshot, round_: int, clients: np.ndarray) -> dict[str, float | None]:
        test = self._test
        seed = derive(self._settings.seed, "test", round_)
        scores, tally = self._engine.evaluate(model, clients, seed, self._states())
        has_rows = test.sizes[clients] > 0
        clients = clients[has_rows]
        losses, accuracies = per_client(scores[has_rows], test.sizes[clients])
        if new := sorted(set(clients[~np.isfinite(losses)].tolist()) - self._unscorable):
            warn(f"round {round_}, {test.describe(new)}: the loss is not finite, and is left out of test_loss")
            self._unscorable.update(new)
        self.latest = Scored(clients, losses, accuracies)
        by_class = (right / rows if rows else None for right, rows in tally[: len(self._columns)].tolist())
        figures = summarise(losses, accuracies, test.sizes[clients], self._settings.tail)
        return figures | dict(zip(self._columns, by_class, strict=True))
