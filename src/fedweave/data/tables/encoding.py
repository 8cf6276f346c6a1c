"""A table's columns as a model's inputs.

All that is fitted follows from counts, sums and sums of squares, which sites can add up without sharing rows.
"""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fedweave.core.cores import on_all_cores
from fedweave.core.memory import require_memory
from fedweave.data.preprocessing import usable_deviation
from fedweave.data.tables.cells import Kind

_MOST_CATEGORIES = 100
_LEAST_ROWS = 2  # what only one row has is a name or a note, from which a model can learn nothing but that row
_BLOCK_VALUES = 1 << 20


class Table(NamedTuple):
    """Numbers and dates as floats, and categories as text."""

    columns: pl.DataFrame
    kinds: dict[str, Kind]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns.shape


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

    @classmethod
    def fit(cls, cells: pl.Series, kind: Kind, standardise: bool) -> Self | None:
        if not cells.count():
            return None
        marks_missing = cells.has_nulls()
        if kind == "category":
            counts = cells.drop_nulls().alias("key").value_counts().filter(pl.col("count") >= _LEAST_ROWS)
            common = counts.sort("count", "key", descending=[True, False])["key"].head(_MOST_CATEGORIES).sort()
            return cls(cells.name, kind, categories=tuple(common), marks_missing=marks_missing and len(common) > 0)
        if not standardise:
            return cls(cells.name, kind, marks_missing=marks_missing)
        known = cells.drop_nulls().to_numpy()  # NumPy's sums do not depend on the number of threads
        mean, deviation = known.mean(), known.std()
        return cls(cells.name, kind, float(mean), float(usable_deviation(mean, deviation)), (), marks_missing)

    def inputs(self) -> dict[str, pl.Expr]:
        cells = pl.selectors.by_name(self.name).as_expr()
        found = {f"{self.name} = {category}": cells.eq_missing(category) for category in self.categories}
        if self.kind != "category":
            found[self.name] = ((cells - self.mean) / self.deviation).fill_null(0)
        return found | ({f"{self.name} is missing": cells.is_null()} if self.marks_missing else {})


@dataclass(frozen=True)
class TableEncoding:
    form: ClassVar[str] = "table"
    vocabulary: ClassVar[None] = None
    columns: tuple[Column, ...]

    @classmethod
    def fit(cls, table: Table, rows: np.ndarray, standardise: bool) -> Self:
        trained = pl.Series(np.sort(rows))
        columns = on_all_cores(
            lambda name: Column.fit(table.columns[name].gather(trained), table.kinds[name], standardise), [*table.kinds]
        )
        used = tuple(column for column in columns if column and column.inputs())
        if not used:
            raise ValueError(
                "no column has anything to learn from: all are empty, or text that never repeats. To learn from a "
                "column of text, name it with data.text"
            )
        if unused := sorted(table.kinds.keys() - {column.name for column in used}):
            listed = ", ".join(map(repr, unused[:10]))
            warnings.warn(f"left out the columns that are empty or whose text never repeats: {listed}", stacklevel=2)
        return cls(used)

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
        for first in range(0, len(places), step):  # whole rows are scattered, which costs less than single cells
            own = places[first : first + step]
            encoded[own[own >= 0]] = table.columns.slice(first, step).select(named).to_numpy(order="c")[own >= 0]
        return torch.from_numpy(encoded)
