"""The results of one run or of many, as the report reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import polars as pl

from fedweave.core.measures import Measure

ALONE, POOLED = REFERENCES = "each alone", "all pooled"
IS_REFERENCE = pl.col("method").is_in(REFERENCES)


class Outcome(NamedTuple):
    """One method's run with one seed."""

    method: str
    seed: int
    summary: dict[str, Any]
    """With `error`, if it failed."""
    history: pl.DataFrame
    clients: pl.DataFrame


@dataclass(frozen=True)
class Findings:
    """Each table but `labels` starts with the columns `method` and `seed`."""

    trials: pl.DataFrame
    history: pl.DataFrame
    clients: pl.DataFrame
    labels: pl.DataFrame
    measures: list[Measure]
    """Methods are judged by the first that has values."""
    settings: dict[str, dict[str, Any]]
    """By title."""
    clients_recur: bool = True
    """Whether a name stands for the same client under every seed."""
    comparable: bool = True
    """Whether all runs of a seed had the same data and split. If not, `notes` stand in for a verdict."""
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    """Others to show, by title."""
    notes: list[str] = field(default_factory=list)
    """What to read before all else."""

    @classmethod
    def of(
        cls,
        outcomes: Sequence[Outcome],
        labels: pl.DataFrame,
        measures: list[Measure],
        settings: dict[str, dict[str, Any]],
        **others: Any,
    ) -> Self:
        rows = [{"method": each.method, "seed": each.seed} | each.summary for each in outcomes]
        trials = pl.DataFrame([{"error": None} | row for row in rows], infer_schema_length=None)
        trials = trials.select(pl.exclude("error").name.keep(), pl.col("error").cast(pl.String))
        history, clients = (
            pl.concat([_keyed(each, getattr(each, name)) for each in outcomes], how="diagonal_relaxed")
            for name in ("history", "clients")
        )
        return cls(trials.cast({pl.Null: pl.Float64}), history, clients, labels, measures, settings, **others)

    @cached_property
    def methods(self) -> list[str]:
        """The references come last."""
        return sorted(self.trials["method"].unique(maintain_order=True), key=lambda name: name in REFERENCES)

    @cached_property
    def measured(self) -> list[Measure]:
        return [each for each in self.measures if has(self.trials, each.name)]

    @property
    def judged(self) -> Measure:
        return [*self.measured, *self.measures][0]


def has(table: pl.DataFrame, column: str) -> bool:
    return column in table.columns and table[column].count() > 0


def _keyed(outcome: Outcome, table: pl.DataFrame) -> pl.DataFrame:
    keys = pl.DataFrame({"method": [outcome.method], "seed": [outcome.seed]})
    return keys.join(table, how="cross", maintain_order="right")
