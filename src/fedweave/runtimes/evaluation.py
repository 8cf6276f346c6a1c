"""Testing the model during a run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.core.cores import available_cores, use_cores
from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.measures import ACCURACY, CLASS_COLUMN, LOSS, Measure
from fedweave.core.randomness import derive, generator
from fedweave.engine.engine import Engine
from fedweave.engine.job import Job, prepare_job
from fedweave.engine.scoring import Request
from fedweave.methods.method import Method
from fedweave.runtimes.metrics import METRICS, RESERVED, Scored, per_client, summarise, summarise_metric
from fedweave.runtimes.scorers import finite_or_nan
from fedweave.runtimes.setbacks import warn
from fedweave.runtimes.settings import RunSettings
from fedweave.runtimes.setup import Setup

_MOST_CLASS_COLUMNS = 200
_LAZY_SAMPLE = 1000


def measures_of(setup: Setup) -> list[Measure]:
    return [ACCURACY, *(Measure(name, metric.lower_is_better) for name, metric in setup.metrics.items()), LOSS]


class Evaluation:
    def __init__(
        self,
        engine: Engine,
        job: Job,
        purpose: str,
        setup: Setup,
        settings: RunSettings,
        states: Callable[[], Mapping[int, Any]] = dict,
    ) -> None:
        """`states` gives, by client, the states of those that are scored on a personal model."""
        self._states, self._setup, self._measures = states, setup, measures_of(setup)[1:-1]
        self.latest: Scored | None = None
        self._engine, self._test, self._settings = engine, (test := job.populations[purpose]), settings
        classes: Sequence[object] = setup.classes or range(job.classes)
        self._by_class = [f"{CLASS_COLUMN}{name}" for name in list(classes)[: job.classes]]
        self._by_class *= len(self._by_class) <= _MOST_CLASS_COLUMNS
        own = [column for each in self._measures for column in each.columns]
        homes = setup.domains if setup.home and purpose == "test" else None
        self._at_home = np.array([homes[name] == setup.home for name in test.names]) if homes else None
        self.columns = [*METRICS, *["own_accuracy"] * bool(homes), *own, *self._by_class]
        self._check_metrics(job, own)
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
            return dict.fromkeys(self.columns)
        if round_ < settings.rounds:
            figures = self._score(model, round_, self._sampled)
            if len(self._sampled) == len(self._at_end) or not settings.reached(figures["accuracy"]):
                return figures
        return self.in_full(model, round_)

    def in_full(self, model: Snapshot, round_: int) -> dict[str, float | None]:
        return self._score(model, round_, self._at_end)

    def _score(self, model: Snapshot, round_: int, clients: np.ndarray) -> dict[str, float | None]:
        test = self._test
        request = Request(test.purpose, derive(self._settings.seed, "test", round_), bool(self._measures))
        scores, tally, outputs = self._engine.evaluate(model, clients, request, self._states())
        has_rows = test.sizes[clients] > 0
        clients = clients[has_rows]
        losses, accuracies = per_client(scores[has_rows], sizes := test.sizes[clients])
        if new := sorted(set(clients[~np.isfinite(losses)].tolist()) - self._unscorable):
            warn(f"round {round_}, {test.describe(new)}: the loss is not finite, and is left out of test_loss")
            self._unscorable.update(new)
        figures = summarise(losses, accuracies, sizes, self._settings.tail)
        if self._at_home is not None:
            at_home = accuracies[self._at_home[clients] & ~np.isnan(accuracies)]
            figures["own_accuracy"] = float(at_home.mean()) if len(at_home) else None
        found = {ACCURACY.name: accuracies, LOSS.name: losses}
        if self._measures:
            output, target = map(torch.cat, zip(*(pair for own in outputs for pair in own), strict=True))
            for measure in self._measures:
                try:
                    found[measure.name] = self._measure(measure, output, target, sizes)
                    [pooled] = self._measure(measure, output, target, sizes.sum(keepdims=True))
                except Exception as error:
                    problem = f"the metric {measure.name} fails: {type(error).__name__}: {error}"
                    raise TrainingError(f"round {round_}: {problem}") from error
                figures |= summarise_metric(measure, found[measure.name], pooled)
        self.latest = Scored(clients, found)
        by_class = (right / rows if rows else None for right, rows in tally[: len(self._by_class)].tolist())
        return figures | dict(zip(self._by_class, by_class, strict=True))

    def _measure(self, measure: Measure, output: Tensor, target: Tensor, sizes: np.ndarray) -> np.ndarray:
        if unscale := self._setup.unscale:
            output, target = unscale(output), unscale(target)
        return finite_or_nan(self._setup.metrics[measure.name].by_client(output, target, sizes))

    def _check_metrics(self, job: Job, columns: list[str]) -> None:
        """A user's own is not tried here, since two rows may be too few for it."""
        if taken := sorted(name for name in columns if name in RESERVED or columns.count(name) > 1):
            raise ValueError(f"the history already has a column {taken[0]!r}, so that metric needs another name")
        for measure in self._measures:
            if job.sample[0] is None:
                raise ValueError("metrics need the model's output to be a tensor, or to hold one as `logits`")
            try:
                if self._setup.metrics[measure.name].is_built_in:
                    self._measure(measure, *job.sample, np.array([len(job.sample[1])]))
            except ValueError as error:
                raise ValueError(f"the metric {measure.name} does not fit this task: {error}") from error


def score_once(setup: Setup, settings: RunSettings) -> dict[str, float | None]:
    """The model as it is, on the test data, or on the training data if there is none."""
    test = setup.train if setup.test is None else setup.test
    with use_cores(1):
        job = prepare_job(setup.model, Method().pipeline(), test, test, setup.loss)
    with use_cores(settings.workers or available_cores()), closing(Engine(job, "general")) as engine:
        return Evaluation(engine, job, "test", setup, settings).in_full(job.view.read(setup.model), 1)
