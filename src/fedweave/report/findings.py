"""The results of one run or of many, as the report reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
    subject: str = "method"
    """What the names in the column `method` stand for."""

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


def stacked(parts: list[Findings]) -> Findings:
    tables = {
        key: pl.concat([getattr(part, key) for part in parts], how="diagonal_relaxed")
        for key in ("trials", "history", "clients")
    }
    measures = list(dict.fromkeys(measure for part in parts for measure in part.measures))
    settings = {title: table for part in parts for title, table in part.settings.items()}
    others = {
        f"{title}, in {next(iter(part.settings))}": table for part in parts for title, table in part.tables.items()
    }
    return replace(parts[0], **tables, measures=measures, settings=settings, tables=others)


def between_clusters(
    parts: list[Findings], table: pl.DataFrame, settings: dict[str, dict[str, Any]], notes: Sequence[str] = ()
) -> Findings:
    """Each head that has had a round stands where a method would."""
    parts = [part for part in parts if len(part.history)] or parts
    labels = pl.concat([part.labels for part in parts], how="vertical_relaxed")
    own = {"labels": labels, "settings": settings, "tables": {"Clusters": table}}
    return replace(stacked(parts), **own, comparable=False, subject="cluster", notes=[*notes, *about_clusters(table)])  # type: ignore[arg-type]


def about_clusters(table: pl.DataFrame) -> list[str]:
    up = table.filter(~pl.col("down")).drop_nulls("accuracy").sort("accuracy")
    sent = table.select(pl.col("bytes_to_heads").sum()).item() / 1e6
    answer = f"Each of the {len(table)} clusters has a model of its own."
    if len(up):
        mean, worst = up.select(pl.col("accuracy").mean()).item(), up.row(0, named=True)
        answer = (
            f"The heads' mean accuracy is {mean:.3f}, and the worst is {worst['cluster']}'s, {worst['accuracy']:.3f}."
        )
    down = ", ".join(table.filter("down")["cluster"])
    return [
        answer,
        f"The heads sent each other {sent:,.1f} MB." + f" Down at the end, and not counted: {down}." * bool(down),
    ]


def has(table: pl.DataFrame, column: str) -> bool:
    return column in table.columns and table[column].count() > 0


def _keyed(outcome: Outcome, table: pl.DataFrame) -> pl.DataFrame:
    keys = pl.DataFrame({"method": [outcome.method], "seed": [outcome.seed]})
    return keys.join(table, how="cross", maintain_order="right")
