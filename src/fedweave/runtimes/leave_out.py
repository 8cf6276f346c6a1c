"""Leave one domain out: train on the others, choose on their validation rows, and score the unseen one once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import polars as pl
from torch import nn

from fedweave.core.errors import TrainingError, position
from fedweave.engine.augmenting import Augmentation
from fedweave.engine.clients import ClientData
from fedweave.engine.job import prepare_job
from fedweave.engine.losses import Loss
from fedweave.methods.method import Method
from fedweave.methods.presets import named_methods
from fedweave.runtimes.callbacks import Callbacks
from fedweave.runtimes.evaluation import score_once
from fedweave.runtimes.history import Row
from fedweave.runtimes.metrics import merit
from fedweave.runtimes.result import Result
from fedweave.runtimes.setbacks import warn
from fedweave.runtimes.settings import RunSettings
from fedweave.runtimes.setup import Setup, by_name
from fedweave.runtimes.simulator import Simulation

_MOST_DOMAINS = 100

_TRIAL = {
    "domain": pl.String,
    "candidate": pl.String,
    "round": pl.Int64,
    "validation_accuracy": pl.Float64,
    "validation_loss": pl.Float64,
}


class Trial(NamedTuple):
    """One candidate, trained without one domain."""

    candidate: str
    result: Result
    setup: Setup
    unseen: ClientData
    error: TrainingError | None = None
    """Why it stopped early. Its finished rounds still count."""


@dataclass(frozen=True)
class Generalisation:
    domains: pl.DataFrame
    """A row per held-out domain: the chosen candidate and round, and that model's score on the domain."""
    trials: pl.DataFrame
    """A row per domain and candidate, with its best round on the source domains."""
    results: dict[Any, Result]
    """By held-out domain, the chosen candidate's run. Its model is that of the chosen round."""

    @property
    def accuracy(self) -> float | None:
        """The mean over the held-out domains."""
        return self.domains.select(pl.col("accuracy").mean()).item()


class Study:
    """Collects the domains' outcomes. Only the best trial so far stays in memory."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._domains, self._trials, self._results = list[Row](), list[Row](), dict[Any, Result]()

    def add(self, domain: Any, trials: Iterable[Trial]) -> None:
        best: tuple[tuple[float, float], Row, Trial] | None = None
        errors = []
        for trial in trials:
            result = trial.result
            figures = result.figures
            found = result.round or None, figures.get("accuracy_pooled"), figures.get("test_loss")
            self._trials.append(row := dict(zip(_TRIAL, (str(domain), trial.candidate, *found), strict=True)))
            if trial.error:
                errors.append(f"without domain {domain}, {trial.candidate} stopped early: {trial.error}")
            if max(merit(figures)) > -float("inf") and (best is None or merit(figures) > best[0]):
                best = merit(figures), row, trial
        if best is None:
            raise TrainingError(errors[0] if errors else f"without domain {domain}, no validation loss is finite")
        for error in errors:
            warn(error)
        _, row, trial = best
        figures = score_once(Setup(trial.result.model, {domain: trial.unseen}, loss=trial.setup.loss), self._settings)
        self._domains.append(row | {"accuracy": figures["accuracy"], "loss": figures["test_loss"]})
        self._results[domain] = trial.result

    def outcome(self) -> Generalisation:
        domains = pl.DataFrame(self._domains, schema=_TRIAL | {"accuracy": pl.Float64, "loss": pl.Float64})
        return Generalisation(domains, pl.DataFrame(self._trials, schema=_TRIAL), dict(self._results))


def domains_to_leave_out(names: Sequence[Any], wanted: Iterable[object] | None, known_as: str = "domains") -> list[Any]:
    if len(names) < 2:
        raise ValueError(f"leaving one domain out needs at least two, but the data has {len(names)}")
    chosen = names if wanted is None else [names[position("domain", each, names, known_as)] for each in wanted]
    if not (chosen := list(dict.fromkeys(chosen))):
        raise ValueError("the list of domains to leave out is empty")
    if len(chosen) > _MOST_DOMAINS:
        raise ValueError(
            f"leaving out each of {len(chosen):,} domains takes as many runs, and the most is {_MOST_DOMAINS}; "
            "name some, or hold out a share of the clients with data.test_clients"
        )
    return chosen


def leave_one_domain_out(
    model: nn.Module,
    domains: Mapping[Any, ClientData] | Sequence[ClientData],
    *,
    method: Method | str | Sequence[Method | str] | Mapping[str, Method | str] = "fedomg",
    held_out: Sequence[Any] | None = None,
    validation_share: float = 0.1,
    loss: Loss | str | None = None,
    augment: Augmentation | None = None,
    on_round: Callbacks = None,
    **settings: Any,
) -> Generalisation:
    """Hold out each domain in turn, and train a copy of `model` with every other domain as one client.

    Args:
        domains: all of each domain's rows, as an `(x, y)` pair or a `Dataset`. A dict names them.
        method: one method, or several candidates, of which the best on the source domains is scored.
        held_out: the domains to hold out. Default: each.
        validation_share: of each source domain's rows, on which the candidate and the round are chosen.
        loss, augment, on_round, settings: as in `simulate`.
    """
    if not 0 < validation_share < 1:
        raise ValueError(f"validation_share must lie between 0 and 1, not {validation_share}")
    run, candidates = RunSettings(**settings), named_methods(method)
    named = by_name(domains)
    chosen = domains_to_leave_out(list(named), [held_out] if isinstance(held_out, str | Integral) else held_out)
    prepare_job(model, Method().pipeline(), named, None, loss)  # refuses now what would fail only when scored
    setup, study = Setup(model, named, loss=loss, augment=augment), Study(run)
    for name, rows in setup.rows().items():
        if len(rows) < 2:
            raise ValueError(f"domain {name} needs at least two rows, to train and to validate on, but has {len(rows)}")
    halves = setup.with_validation(validation_share, run.seed)  # which do not depend on the domain that is left out

    def attempt(domain: Any, candidate: str) -> Trial:
        train, validation = (
            {name: half for name, half in by_name(each).items() if name != domain}
            for each in (halves.train, halves.validation)
        )
        simulation = Simulation(replace(setup, train=train, test=validation), candidates[candidate], run, True)
        try:
            simulation.run(on_round)
        except TrainingError as error:
            return Trial(candidate, simulation.result(), setup, named[domain], error)
        return Trial(candidate, simulation.result(), setup, named[domain])

    for domain in chosen:
        study.add(domain, map(partial(attempt, domain), candidates))
    return study.outcome()
