"""The history's rows: their figures of traffic, which of two is better, and the table that they make."""

from typing import Any

import polars as pl

from fedweave.core.conflict import LAYER_COLUMN
from fedweave.core.measures import CLASS_COLUMN, Measure
from fedweave.core.server import ServerState, Step
from fedweave.runtimes.metrics import merit
from fedweave.runtimes.settings import RunSettings

Row = dict[str, Any]

_FIRST_COLUMNS = {"round": pl.Int64, "seconds": pl.Float64}


def traffic(step: Step, state: ServerState, now: float, trip_bytes: tuple[int, int]) -> Row:
    (down, up), staleness = trip_bytes, [task.staleness for task in step.tasks]
    return {
        "clients": len(step.tasks),
        "failed": len(step.failures),
        "lost": step.lost,
        "discarded": step.discarded,
        "virtual_time": now,
        "trips": state.trips,
        "bytes_sent": state.trips * down + state.uploads * up + state.extra_bytes,
        "staleness": sum(staleness) / len(staleness) if staleness else None,
        "staleness_max": max(staleness, default=None),
    }


def is_better(row: Row, best: Row, settings: RunSettings, watched: Measure | None, validates: bool) -> bool:
    """Unless early stopping `watched` a measure or the test data `validates`, the later round is."""
    every, stopping = settings.eval_every, settings.early_stopping
    if stopping and watched:  # a last round between two evaluations would not compete in a longer run
        is_due = row["round"] % every == 0
        return bool(best["round"] % every) or row is best or (is_due and stopping.improves(watched, row, best))
    return not validates or merit(row) >= merit(best)


def history_table(rows: list[Row]) -> pl.DataFrame:
    """The many columns by class and by layer come last."""
    history = pl.DataFrame(rows, infer_schema_length=None) if rows else pl.DataFrame(schema=_FIRST_COLUMNS)
    history = history.cast({name: pl.Float64 for name, kind in history.schema.items() if kind == pl.Null})
    return history.select(sorted(history.columns, key=lambda name: name.startswith((CLASS_COLUMN, LAYER_COLUMN))))
