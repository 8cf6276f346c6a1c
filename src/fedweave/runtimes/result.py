"""What a run gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl
from torch import nn

from fedweave.core.measures import Measure
from fedweave.core.server import Failure
from fedweave.engine.engine import Choice
from fedweave.privacy.guarantee import Guarantee
from fedweave.report.findings import Findings, Outcome
from fedweave.report.page import Report
from fedweave.runtimes.metrics import METRICS


@dataclass(frozen=True, repr=False)
class Result:
    model: nn.Module
    """A trained copy. The caller's model is untouched."""
    history: pl.DataFrame
    """A row per round."""
    clients: pl.DataFrame
    """A row per client, with its scores for `model`."""
    labels: pl.DataFrame
    """A row per client and class, with its training rows of that class."""
    failures: list[Failure]
    """The updates that were left out."""
    engine: Choice
    unfinished: int
    """The trips that were still in flight, or waiting in the buffer, at the end."""
    personal: Mapping[Any, nn.Module]
    """By client, its own model, under a method that keeps them."""
    round: int
    """The round after which `model` is: the last, unless it was chosen on validation data."""
    measures: list[Measure]
    """What the clients were scored by."""
    method: str
    """The preset's name, or the names of the parts."""
    settings: dict[str, Any]
    privacy: Guarantee | None = None
    """The mechanism, and what it promises."""

    @property
    def epsilon(self) -> float | None:
        """The privacy spent, or `None` for a run that is not private."""
        return self.privacy.private_epsilon if self.privacy else None

    @property
    def figures(self) -> dict[str, Any]:
        """The history's row for `model`."""
        return self.history.row(self.round - 1, named=True) if self.round else {}

    @property
    def summary(self) -> dict[str, Any]:
        last, kept = self.history.row(-1, named=True) if len(self.history) else {}, self.figures
        own = (name for each in self.measures[1:-1] for name in each.columns)
        return {
            "round": self.round,
            **{name: kept.get(name) for name in (*METRICS, *own)},
            "seconds": self.history["seconds"].sum() if last else 0.0,
            **{name: last.get(name, 0) for name in ("virtual_time", "trips", "bytes_sent")},
            "unfinished_trips": self.unfinished,
            "failed_updates": len(self.failures),
            "engine": self.engine.path,
            "epsilon": self.epsilon,
        } | (self.privacy.summary() if self.privacy else {})

    def outcome(self, name: str | None = None) -> Outcome:
        return Outcome(name or self.method, self.settings["seed"], self.summary, self.history, self.clients)

    def report(self) -> Report:
        """The page of charts, to `save` or to show in a notebook."""
        return Report(Findings.of([self.outcome()], self.labels, self.measures, {self.method: self.settings}))

    def __repr__(self) -> str:
        figures = (f", {each.title} {value:.3f}" for each in self.measures if (value := self.figures.get(each.name)))
        spent = "" if self.epsilon is None else f", epsilon {self.epsilon:.3g}"
        return f"Result({self.method}, round {self.round}{''.join(figures)}{spent})"

    def _repr_html_(self) -> str:
        return self.report().summary()
