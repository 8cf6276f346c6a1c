"""What a column's cells mean: numbers, dates or categories, however they are spelt."""

from datetime import datetime
from typing import Literal

import numpy as np
import polars as pl
from dateutil.parser import parse, parserinfo

from fedweave.data.names import tidy
from fedweave.data.settings import DataSettings
from fedweave.data.tables.sheets import Sheet

Kind = Literal["number", "date", "category"]

NO_NAME = ("", "na", "n/a", "n.a.", "#n/a", "nan", "null", "?")
"""Cells that stand for no value, in any letter case."""

NO_NUMBER = (*NO_NAME, "none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}")
_SAMPLE = 2000
_SECONDS_A_DAY = 86_400
_YEARS_AHEAD = 5
_EPOCH = datetime(1970, 1, 1)
_NUMBER = r"^[-+]?([1-9]\d{0,2}([O]\d{3})+|\d*)([M]\d*)?([eE][-+]?\d+)?$"
_SHORT_DATE = r"^(\d\d?)([-/.])(\d\d?)[-/.]\d{2,4}\b"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    rf"|(\d\d?\w{{0,2}}[-. ]+{_MONTH}|{_MONTH}\.? \d\d?\w{{0,2}})[-., ]+\d{{2,4}})([ T,]+\d\d?:.*)?$"
)


class _RecentYears(parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """By default, someone born in 55 would be born in 2055."""
        latest = datetime.now().year + _YEARS_AHEAD
        return year if century_specified or year >= 100 else latest - (latest - year) % 100


class Cells:
    """Reads a sheet's columns. A cell that is not what its column is raises an error that says where it stands."""

    def __init__(self, sheet: Sheet, data: DataSettings) -> None:
        self._sheet, self._data = sheet, data
        self._missing = [cell.strip().lower() for cell in data.missing or ()]

    def kind(self, name: str, share: float = 0.5) -> Kind:
        """What at least this share of its cells are."""
        cells = self._sheet.cells[name]
        if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
            raise _unreadable(cells)
        if cells.dtype != pl.String:
            return "number" if cells.dtype.is_numeric() else "date" if cells.dtype.is_temporal() else "category"
        cells = cells.drop_nulls()
        sample = self._known(cells.gather_every(max(len(cells) // _SAMPLE, 1)), NO_NUMBER).drop_nulls()
        with_point, with_comma = _readings(sample)
        if with_point.fill_null(with_comma).count() >= share * len(sample):
            return "number"
        return "date" if sample.str.contains(_DATE).sum() >= share * len(sample) else "category"

    def read(self, name: str, kind: Kind) -> pl.Series:
        return {"number": self.numbers, "date": self.days, "category": self.categories}[kind](name).alias(name)

    def names(self, name: str, missing: tuple[str, ...] = NO_NAME) -> pl.Series:
        cells = self._sheet.cells[name]
        if cells.dtype.is_float() and (cells == cells.round()).all():  # whole numbers, once some were missing
            cells = cells.cast(pl.Int64, strict=False)
        return self._known(as_text(cells), () if cells.dtype == pl.Enum else missing)

    def categories(self, name: str) -> pl.Series:
        cells = self.names(name)
        distinct = cells.drop_nulls().unique()
        keys = tidy(distinct).str.replace(r"^(-?\d+)[.,]0+$", "$1")
        keys = keys if self._data.match_case else keys.str.to_lowercase()
        return cells.replace_strict(distinct, keys, default=None, return_dtype=pl.String)

    def numbers(self, name: str) -> pl.Series:
        cells = self._sheet.cells[name]
        values = self._parsed(cells) if cells.dtype == pl.String else cells.cast(pl.Float64)
        if (endless := values.is_infinite()).any():
            raise self._refusal(cells, endless.arg_true()[0], "which is no finite number")
        markers = (
            pl.Series(self._missing, dtype=pl.String).str.replace(",", ".").cast(pl.Float64, strict=False).drop_nulls()
        )
        return (values.set(values.is_in(markers.to_list()), None) if len(markers) else values).fill_nan(None)

    def days(self, name: str) -> pl.Series:
        """Since 1970."""
        cells = self._sheet.cells[name]
        if cells.dtype in (pl.Date, pl.Datetime):
            return cells.dt.epoch("s") / _SECONDS_A_DAY
        if cells.dtype.is_temporal():
            return cells.cast(pl.Duration("ms")).dt.total_seconds() / _SECONDS_A_DAY
        cells = self._known(cells.cast(pl.String), NO_NUMBER)
        if (others := ~cells.str.contains(_DATE)).any():
            raise self._refusal(cells, others.arg_true()[0], "which is no date, as the column's other cells are")
        standard = cells.str.replace("T", " ").str.replace(r"^(\d{4}-\d\d-\d\d)$", "$1 00:00:00")
        standard = standard.set(~standard.str.contains(r"^\d{4}-").fill_null(False), None)
        seconds = standard.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False).dt.epoch("s")
        rest = (seconds.is_null() & cells.is_not_null()).arg_true().to_numpy()
        for file in np.unique(self._sheet.file_of[rest]):  # each site may have its own order of day and month
            places = rest[self._sheet.file_of[rest] == file]
            seconds.scatter(places, self._seconds(cells, places))
        return seconds / _SECONDS_A_DAY

    def _known(self, cells: pl.Series, missing: tuple[str, ...]) -> pl.Series:
        cells = cells.str.strip_chars()
        return cells.set(cells.str.to_lowercase().is_in([*missing, *self._missing]).fill_null(False), None)

    def _parsed(self, cells: pl.Series) -> pl.Series:
        """Most cells take one cast. Only the others are looked at closely."""
        marks = set(self._sheet.marks)
        plain = cells if marks == {"."} else cells.str.replace_many([".", ","], ["x", "." if marks == {","} else "x"])
        values = plain.cast(pl.Float64, strict=False)
        if values.null_count() == cells.null_count():
            return values
        places = (values.is_null() & cells.is_not_null()).arg_true()
        known = self._known(cells[places], NO_NUMBER)
        with_point, with_comma = _readings(known)
        mark = pl.Series(self._sheet.marks, dtype=pl.String).gather(self._sheet.file_of[places.to_numpy()])
        if (ambiguous := (with_point != with_comma) & mark.is_null()).any():
            problem = "whose mark may be a decimal one or stand for thousands; say which is decimal with data.decimal"
            raise self._refusal(cells, places[ambiguous.arg_true()[0]], problem)
        found = with_comma.zip_with(mark.eq_missing(",") & with_comma.is_not_null(), with_point.fill_null(with_comma))
        if (wrong := found.is_null() & known.is_not_null()).any():
            problem = (
                f"which is no number ({wrong.sum():,} such cells). Correct it, or list it in data.missing, or the "
                "column in data.categorical"
            )
            raise self._refusal(cells, places[wrong.arg_true()[0]], problem)
        return values.scatter(places, found)

    def _seconds(self, cells: pl.Series, places: np.ndarray) -> pl.Series:
        own, seconds, years = cells[places], {}, _RecentYears()
        day_first, is_short = self._day_first(cells, places), own.str.contains(_SHORT_DATE)
        for at in own.arg_unique():
            try:
                moment = parse(own[at], years, dayfirst=day_first and is_short[at], ignoretz=True)
            except ValueError, OverflowError:
                raise self._refusal(cells, places[at], "which is no date in the calendar") from None
            seconds[own[at]] = int((moment - _EPOCH).total_seconds())
        return own.replace_strict(seconds, return_dtype=pl.Int64)

    def _day_first(self, cells: pl.Series, places: np.ndarray) -> bool:
        first, separator, second = cells[places].str.extract_groups(_SHORT_DATE).struct.unnest()
        first, second = first.cast(pl.Int64), second.cast(pl.Int64)
        days, months = first > 12, second > 12
        given, is_shown = self._data.day_first, days.any() or months.any() or (separator == ".").any()
        if given is None and not is_shown and (differing := first != second).any():
            problem = "whose day and month could be either way round; set data.day_first to true or false"
            raise self._refusal(cells, places[differing.arg_true()[0]], problem)
        day_first = days.sum() >= months.sum() if given is None else given
        if (contrary := months if day_first else days).any():
            raise self._refusal(cells, places[contrary.arg_true()[0]], "whose day and month are the other way round")
        return day_first

    def _refusal(self, cells: pl.Series, at: int, problem: str) -> ValueError:
        return ValueError(f"{self._sheet.where(at)}: the column {cells.name!r} has {cells[int(at)]!r:.100}, {problem}")


def as_text(cells: pl.Series) -> pl.Series:
    try:
        return cells.dt.to_string() if cells.dtype == pl.Duration else cells.cast(pl.String)
    except pl.exceptions.PolarsError as error:
        raise _unreadable(cells) from error


def _unreadable(cells: pl.Series) -> ValueError:
    return ValueError(f"the column {cells.name!r} holds {cells.dtype}; leave it out with data.ignore")


def _readings(cells: pl.Series) -> list[pl.Series]:
    """Each cell's value if the point is the decimal mark, and if the comma is. It is null where it cannot be."""
    factor = 1 - 0.99 * cells.str.ends_with("%").cast(pl.Float64)
    bare = cells.str.replace_many([*"".join(map(chr, range(0xFF0B, 0xFF1A)))], [*"+,-./0123456789"])  # full-width
    bare = bare.str.replace_all(r"\s*[\p{Sc}%]\s*", "").str.replace("\N{MINUS SIGN}", "-")
    bare = bare.str.replace_all(r"[\s'\u2019](\d{3})\b", "$1")
    readings = []
    for mark, other in (".,", ",."):
        fits = bare.str.contains(_NUMBER.replace("M", mark).replace("O", other))
        values = bare.str.replace_all(other, "", literal=True).str.replace(",", ".").cast(pl.Float64, strict=False)
        readings.append(values.set(~fits.fill_null(False), None) * factor.round(2))
    return readings
