"""What a run of clusters gives."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import polars as pl

from fedweave.report.findings import Findings, between_clusters
from fedweave.report.page import Report
from fedweave.runtimes.result import Result


@dataclass(frozen=True, repr=False)
class ClusterResult:
    heads: dict[str, Result]
    """By cluster. There is no global model."""
    table: pl.DataFrame
    """A row per cluster."""
    ignored: dict[str, list[str]]
    """By cluster, the messages that did not fit."""
    seed: int
    network: dict[str, Any]

    @classmethod
    def of(cls, heads: dict[str, Result], about: Mapping[str, dict[str, Any]], *others: Any) -> Self:
        own_only = {name: each.privacy and replace(each.privacy, of_cluster=True) for name, each in heads.items()}
        heads, rows = {name: replace(each, privacy=own_only[name]) for name, each in heads.items()}, []
        for name, head in heads.items():
            own = "own_accuracy", *(each.name for each in head.measures[1:]), "trips", "bytes_to_heads"
            figures = {key: head.figures.get(key) for key in ("round", "accuracy", *own)}
            rows.append({"cluster": name, "method": head.method, **about[name], **figures, "epsilon": head.epsilon})
        return cls(heads, pl.DataFrame(rows, infer_schema_length=None).cast({pl.Null: pl.Float64}), *others)

    @property
    def accuracy(self) -> float | None:
        """The mean over the heads that are up at the end."""
        return self.summary["accuracy"]

    @property
    def summary(self) -> dict[str, Any]:
        up = pl.col("accuracy").filter(~pl.col("down"))
        figures = pl.len().alias("clusters"), pl.col("round").max(), up.mean(), up.min().alias("accuracy_worst_head")
        return self.table.select(*figures, pl.col("trips", "bytes_to_heads").sum()).row(0, named=True)

    @property
    def history(self) -> pl.DataFrame:
        """A row per cluster and round."""
        own = [each.history.with_columns(cluster=pl.lit(name)) for name, each in self.heads.items()]
        history = pl.concat(own, how="diagonal_relaxed")
        return history.insert_column(0, history.drop_in_place("cluster"))

    def report(self) -> Report:
        parts = [
            Findings.of(
                [each.outcome(name)._replace(seed=self.seed)], each.labels, each.measures, {name: each.settings}
            )
            for name, each in self.heads.items()
        ]
        settings = {"network": self.network} | {name: each.settings for name, each in self.heads.items()}
        return Report(between_clusters(parts, self.table, settings))

    def __repr__(self) -> str:
        accuracy = "" if self.accuracy is None else f", accuracy {self.accuracy:.3f}"
        return f"ClusterResult({len(self.heads)} clusters{accuracy})"

    def _repr_html_(self) -> str:
        return self.report().summary()
