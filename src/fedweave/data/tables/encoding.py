"""A table's columns as a model's inputs.

All that is fitted follows from counts, sums and sums of squares, which sites can add up without sharing rows.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fedweave.core.cores import on_all_cores
from fedweave.core.memory import require_memory
from fedweave.core.randomness import derive
from fedweave.data.preprocessing import Moments, scaling_of
from fedweave.data.tables.cells import Kind

MOST_CATEGORIES = 100
_LEAST_ROWS = 2  # what only one row has is a name or a note, from which a model can learn nothing but that row
_BUCKETS = 32
_USUAL_DATE = 18_000.0, 3650.0  # in days: about 2020, and ten years
_BLOCK_VALUES = 1 << 20


class Table(NamedTuple):
    """Numbers and dates as floats, and categories as text."""

    columns: pl.DataFrame
    kinds: dict[str, Kind]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns.shape

    def summaries(self, rows: np.ndarray, least_rows: int = _LEAST_ROWS) -> list[Summary]:
        chosen = pl.Series(np.sort(rows))
        return on_all_cores(
            lambda name: Summary.of(self.columns[name].gather(chosen), self.kinds[name], least_rows), [*self.kinds]
        )


class Summary(NamedTuple):
    """Of a column's cells that are not empty."""

    name: str
    kind: Kind
    moments: Moments
    categories: tuple[str, ...] = ()
    """The most common first."""

    @classmethod
    def of(cls, cells: pl.Series, kind: Kind, least_rows: int) -> Self:
        known = cells.drop_nulls()
        if kind != "category":  # NumPy's sums do not depend on the number of threads
            return cls(cells.name, kind, Moments.of(known.to_numpy()))
        counts = known.alias("key").value_counts().filter(pl.col("count") >= least_rows)
        common = counts.sort("count", "key", descending=[True, False])["key"].head(MOST_CATEGORIES)
        return cls(cells.name, kind, Moments(len(known)), tuple(common))


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    mean: float = 0.0
    deviation: float = 1.0
    categories: tuple[str, ...] = ()
    """Each is an input of 0 or 1. Any other category is zero in all."""
    marks_missing: bool = False
    """Whether one more input says that the cell is empty. An empty number counts as the mean."""
    buckets: int = 0
    """Where the categories must stay unknown, each goes by its hash into one of so many inputs."""
    squashes: bool = False
    """Where a number's scale must stay unknown, it is taken through asinh, which grows as a logarithm does."""

    @classmethod
    def fixed(cls, name: str, kind: Kind, standardise: bool) -> Self:
        if kind == "category":
            return cls(name, kind, buckets=_BUCKETS)
        if kind == "date" and standardise:
            return cls(name, kind, *_USUAL_DATE, marks_missing=True)
        return cls(name, kind, marks_missing=True, squashes=standardise)

    @classmethod
    def fit(cls, summary: Summary, rows: int, standardise: bool) -> Self | None:
        name, kind, moments, common = summary
        if not moments.rows:
            return None
        marks_missing = moments.rows < rows
        if kind == "category":
            return cls(name, kind, categories=tuple(sorted(common)), marks_missing=marks_missing and len(common) > 0)
        [mean], [deviation] = scaling_of([moments]) if standardise else ([0.0], [1.0])
        return cls(name, kind, mean, deviation, (), marks_missing)

    def inputs(self) -> dict[str, pl.Expr]:
        """A column with buckets must first be replaced by its `hashed` cells."""
        cells = pl.selectors.by_name(self.name).as_expr()
        found = {f"{self.name} = {category}": cells.eq_missing(category) for category in self.categories}
        found |= {f"{self.name} in bucket {at}": cells.eq_missing(at) for at in range(self.buckets)}
        if self.kind != "category":
            scaled = (cells - self.mean) / self.deviation
            found[self.name] = (scaled.arcsinh() if self.squashes else scaled).fill_null(0)
        return found | ({f"{self.name} is missing": cells.is_null()} if self.marks_missing else {})

    def hashed(self, cells: pl.Series) -> pl.Series:
        """Polars' own hash may change between its releases."""
        known = {name: derive(0, name) % self.buckets for name in cells.drop_nulls().unique()}
        return cells.replace_strict(known, default=None, return_dtype=pl.Int64)


@dataclass(frozen=True)
class TableEncoding:
    form: ClassVar[str] = "table"
    vocabulary: ClassVar[None] = None
    columns: tuple[Column, ...]

    @classmethod
    def fit(cls, summaries: Sequence[Summary], rows: int, standardise: bool) -> Self:
        columns = (Column.fit(each, rows, standardise) for each in summaries)
        used = tuple(column for column in columns if column and column.inputs())
        if not used:
            raise ValueError(
                "no column has anything to learn from: all are empty, or text that never repeats. To learn from a "
                "column of text, name it with data.text"
            )
        if unused := sorted({each.name for each in summaries} - {column.name for column in used}):
            listed = ", ".join(map(repr, unused[:10]))
            warnings.warn(f"left out the columns that are empty or whose text never repeats: {listed}", stacklevel=2)
        return cls(used)

    @classmethod
    def fixed(cls, table: Table, standardise: bool) -> Self:
        return cls(tuple(Column.fixed(name, kind, standardise) for name, kind in table.kinds.items()))

    @classmethod
    def from_json(cls, columns: list[Any]) -> Self:
        return cls(tuple(Column(**each | {"categories": tuple(each["categories"])}) for each in columns))

    @property
    def names(self) -> list[str]:
        """Of the model's inputs, in order."""
        return [name for column in self.columns for name in column.inputs()]

    def __call__(self, table: Table, rows: np.ndarray | None = None) -> Tensor:
        rows = np.arange(table.shape[0]) if rows is None else rows
        inputs = [each for column in self.columns for each in column.inputs().values()]
        require_memory(4 * len(rows) * len(inputs))
        encoded, places = np.empty((len(rows), len(inputs)), np.float32), np.full(table.shape[0], -1)
        places[rows], step = np.arange(len(rows)), max(_BLOCK_VALUES // len(inputs), 4096)
        named = [each.cast(pl.Float32).alias(str(at)) for at, each in enumerate(inputs)]
        cells = table.columns.with_columns(
            each.hashed(table.columns[each.name]) for each in self.columns if each.buckets
        )
        for first in range(0, len(places), step):  # whole rows are scattered, which costs less than single cells
            own = places[first : first + step]
            encoded[own[own >= 0]] = cells.slice(first, step).select(named).to_numpy(order="c")[own >= 0]
        return torch.from_numpy(encoded)
