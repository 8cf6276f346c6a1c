"""A table's cells, whatever file they come from."""

import csv
import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from fedweave.core.errors import unknown
from fedweave.core.memory import require_memory
from fedweave.core.text import as_utf8
from fedweave.data.names import key_of
from fedweave.data.settings import DataSettings

DELIMITED = (".csv", ".tsv", ".tab")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")

_HEAD_ROWS, _HEAD_LETTERS, _EVIDENCE_CELLS = 100, 1 << 16, 100_000
_FOOT_ROWS = 5
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|mean|average|median|summe|gesamt|totale?|totaal|moyenne):?")
_MOST_COLUMNS = 100_000
_MEMORY_PER_BYTE = 4  # the text and its cells together


@dataclass(frozen=True)
class Sheet:
    """Cells under their headers, which are text unless the file has types, and where each row stands."""

    cells: pl.DataFrame
    files: list[str]
    marks: list[str | None]
    """Each file's decimal mark, or `None` if it does not show."""
    file_of: np.ndarray
    row_of: np.ndarray
    """As a spreadsheet numbers them."""

    @classmethod
    def of(cls, cells: pl.DataFrame, file: str, mark: str | None = ".", first_row: int = 1) -> Self:
        return cls(cells, [file], [mark], np.zeros(len(cells), np.int32), np.arange(len(cells)) + first_row)

    def where(self, at: int) -> str:
        return f"{self.files[self.file_of[at]]}, " * (len(self.files) > 1) + f"row {self.row_of[at]}"

    def only(self, kept: pl.Series) -> Self:
        if kept.all():
            return self
        mask = kept.to_numpy()
        return replace(self, cells=self.cells.filter(kept), file_of=self.file_of[mask], row_of=self.row_of[mask])

    def find(self, name: str) -> str | None:
        alike = (column for column in self.cells.columns if key_of(column) == key_of(name))
        return name if name in self.cells.columns else next(alike, None)

    def column(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise unknown("column", name, self.cells.columns)
        return found


def read_sheets(files: Sequence[Path], data: DataSettings, expected: Iterable[str]) -> Sheet:
    """One table after the other. `expected` holds names of which one marks the header."""
    sheets, wanted = [], set(map(key_of, expected))
    top = os.path.commonpath([file.absolute().parent for file in files])
    for file in files:
        name = file.absolute().relative_to(top).as_posix()
        try:
            sheets.append(_read_sheet(file, name, data, wanted))
        except (ValueError, csv.Error, pl.exceptions.PolarsError) as error:
            raise ValueError(f"{name}: " * (len(files) > 1) + str(error).partition("\n")[0]) from error
    return _joined(sheets) if len(sheets) > 1 else sheets[0]


def with_class_names(cells: pl.DataFrame, features: dict[str, Any]) -> pl.DataFrame:
    """Hugging Face stores classes as numbers, with their names apart and -1 for none."""
    named = {key: each["names"] for key, each in features.items() if isinstance(each, dict) and "names" in each}
    return cells.with_columns(
        pl.col(key).replace_strict(list(range(len(names))), names, default=None, return_dtype=pl.Enum(names))
        for key, names in named.items()
        if key in cells.columns and cells[key].dtype.is_integer() and len(set(names)) == len(names)
    )


def _read_sheet(file: Path, name: str, data: DataSettings, wanted: set[str]) -> Sheet:
    if file.suffix.lower() in PARQUET:
        return Sheet.of(_parquet_cells(file), name)
    if file.suffix.lower() in WORKBOOKS:
        return _under_header(_workbook_cells(file, data.sheet, wanted), name, data.decimal, wanted)
    grid, separator = _delimited_cells(file, data.encoding)
    return _under_header(grid, name, data.decimal or _decimal_mark(grid, separator), wanted)


def _parquet_cells(file: Path) -> pl.DataFrame:
    table = pl.scan_parquet(file, glob=False).drop(pl.selectors.starts_with("__index_level_"))  # as pandas leaves it
    require_memory(file.stat().st_size + 8 * len(table.collect_schema()) * table.select(pl.len()).collect().item())
    with file.open("rb") as stream:
        about = json.loads(pl.read_parquet_metadata(stream).get("huggingface", "{}"))
    return with_class_names(table.collect(), about.get("info", {}).get("features", {}))


def _delimited_cells(file: Path, encoding: str | None) -> tuple[pl.DataFrame, str]:
    from clevercsv import Sniffer

    require_memory(_MEMORY_PER_BYTE * file.stat().st_size)
    content = as_utf8(file.read_bytes(), encoding)
    if b"\0" in (start := content[:_HEAD_LETTERS]):
        raise ValueError("this is not a text file; a workbook's name must end in .xlsx, and Parquet's in .parquet")
    if b"\n" not in start:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    head = b"\n".join(content[: 64 * _HEAD_LETTERS].split(b"\n", _HEAD_ROWS)[:_HEAD_ROWS]).decode(errors="ignore")
    dialect = Sniffer().sniff(head[:_HEAD_LETTERS], delimiters=[",", ";", "\t", "|"])
    separator = (dialect and dialect.delimiter) or ","
    # One column more than any first row has shows the rows that have too many cells.
    width = 1 + max(map(len, csv.reader(io.StringIO(head), delimiter=separator)), default=0)
    if width > _MOST_COLUMNS:
        raise ValueError(f"it has {width - 1:,} columns, and the most is {_MOST_COLUMNS:,}")
    has_quotes = b'"' in content and re.search(f'(?m)(^|[{separator}])"'.encode(), content)  # not just inch marks
    try:
        grid = pl.read_csv(
            content,
            has_header=False,
            separator=separator,
            quote_char='"' if has_quotes else None,
            schema=dict.fromkeys(map(str, range(width)), pl.String),
            missing_columns="insert",
            truncate_ragged_lines=True,
            raise_if_empty=False,
        )
    except pl.exceptions.ComputeError as error:
        lines = enumerate(io.BytesIO(content), 1)
        row = next((f"row {at} has" for at, line in lines if line.count(b'"') % 2), "a cell has")
        raise ValueError(f'{row} a stray quote; a cell with one is written as "5"" nail"') from error
    return grid, separator


def _workbook_cells(file: Path, name: str | None, wanted: set[str]) -> pl.DataFrame:
    from python_calamine import CalamineError, CalamineWorkbook

    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as packed:
            require_memory(_MEMORY_PER_BYTE * sum(member.file_size for member in packed.infolist()))
    try:
        with CalamineWorkbook.from_path(file) as book:
            names = [each for each in book.sheet_names if name is None or key_of(each) == key_of(name)]
            if name and not names:
                raise unknown("sheet", name, book.sheet_names)
            merges = file.suffix.lower() != ".ods"  # of which calamine cannot tell the merged cells
            grids = {each: _rows_of(book.get_sheet_by_name(each, load_merged_cells=merges), merges) for each in names}
    except CalamineError as error:
        raise ValueError(f"this is not a whole workbook, or it has a password ({error})") from error
    filled = {each: rows for each, rows in grids.items() if rows}
    fitting = [each for each, rows in filled.items() if any(_holds(row, wanted) for row in rows[:_HEAD_ROWS])] or [
        *filled
    ]
    if len(fitting) > 1:
        raise ValueError(f"the table could be in any of the sheets {', '.join(fitting)}; name one with data.sheet")
    columns = zip(*filled[fitting[0]], strict=True) if fitting else ()
    return pl.DataFrame([pl.Series(str(at), list(map(_as_text, each)), pl.String) for at, each in enumerate(columns)])


def _rows_of(sheet: Any, merges: bool) -> list[list[object]]:
    """A cell that is merged over several rows holds for each."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _as_text(cell: object) -> str | None:
    """As the cell would stand in a CSV file. A number never has three decimals, which could be read as thousands."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
    return cell.isoformat() if isinstance(cell, date) else str(cell) or None


def _holds(row: Iterable[object], wanted: set[str]) -> bool:
    cells = [key for cell in row if cell is not None and (key := key_of(str(cell)))]
    return not wanted.isdisjoint(cells)


def _decimal_mark(grid: pl.DataFrame, separator: str) -> str | None:
    """The one that more cells prove. 1,234 proves nothing, since it may be a thousand or more."""
    cells = pl.concat(grid.gather_every(max(len(grid) * grid.width // _EVIDENCE_CELLS, 1)).get_columns())
    proof = r"^[^\w.,]*(\d*[M](\d\d?|\d{4,})|(0|\d{4,}|\d+([O]\d{3})+)[M]\d+)([eE][-+]?\d+)?[^\w.,]*$"
    points, commas = (cells.str.contains(proof.replace("M", a).replace("O", b)).sum() for a, b in (".,", ",."))
    if commas > points:  # which may be lists such as 1,2, beside measurements such as 7.412
        return "," if separator == ";" or not cells.str.contains(r"^\W*[1-9]\d{0,2}\.\d{3}\W*$").any() else None
    return "." if points > commas or separator == "," else None


def _under_header(grid: pl.DataFrame, file: str, mark: str | None, wanted: set[str]) -> Sheet:
    rows = [[" ".join((cell or "").split()) for cell in row] for row in grid.head(_HEAD_ROWS).rows()]
    at = _header_row(rows, wanted)
    header, body = rows[at], grid.slice(at + 1)
    named = {name: column for name, column in zip(header, body.columns, strict=True) if name}
    keys = [key_of(name) for name in header if name]
    if len(set(keys)) < len(keys):
        twice = next(name for name in named if keys.count(key_of(name)) > 1)
        raise ValueError(f"row {at + 1} names the column {twice!r} twice")
    sheet = Sheet.of(body.select(pl.col(column).alias(name) for name, column in named.items()), file, mark, at + 2)
    first = header.index(next(iter(named)))  # what stands before it is an index, as pandas and R write one
    for name, column in zip(header[first:], body.get_columns()[first:], strict=True):
        if not name and len(stray := (column.str.strip_chars() != "").arg_true()):
            raise ValueError(
                f"{sheet.where(stray[0])} has {column[stray[0]]!r} in column {int(column.name) + 1}, which has no "
                "header; name the column, or quote the cell before it if that holds the separator"
            )
    return _without_totals(sheet.only(_is_data(sheet.cells)))


def _without_totals(sheet: Sheet) -> Sheet:
    kept = pl.repeat(True, len(sheet.cells), eager=True)
    for at in range(len(kept))[-_FOOT_ROWS:]:
        name, first = next((name, cell) for name, cell in sheet.cells.row(at, named=True).items() if cell)
        if _TOTAL.fullmatch(first.strip()) and (sheet.cells[name] == first).sum() == 1:
            warnings.warn(f"{sheet.files[0]}: left out {sheet.where(at)}, which starts with {first!r}", stacklevel=2)
            kept[at] = False
    return sheet.only(kept)


def _header_row(rows: list[list[str]], wanted: set[str]) -> int:
    """Titles and notes above it have fewer cells."""
    counts = [sum(map(bool, row)) for row in rows]
    if not any(counts):
        raise ValueError("the table is empty")
    wide = [at for at, count in enumerate(counts) if 2 * count > max(counts)]
    if marked := [at for at in wide if _holds(rows[at], wanted)]:
        return marked[0]
    numbers = {at: pl.Series(rows[at]).cast(pl.Float64, strict=False).count() for at in wide}
    widest = counts.index(max(counts))
    at = widest if not numbers[widest] else next((at for at in wide if counts[at] >= max(counts) - 1), widest)
    if 2 * numbers[at] > counts[at]:
        raise ValueError(f"row {at + 1} holds numbers where the header should be; add a row that names the columns")
    return at


def _is_data(cells: pl.DataFrame) -> pl.Series:
    """Neither empty, nor the header again, as in files that were pasted together."""
    first = cells.to_series().str.strip_chars()
    doubtful = (first.fill_null("").is_in(["", first.name])).arg_true()
    stripped = cells[doubtful].select(pl.all().str.strip_chars().fill_null(""))
    is_data = stripped.select(pl.any_horizontal(~pl.nth(at).is_in(["", name]) for at, name in enumerate(cells.columns)))
    return pl.repeat(True, len(cells), eager=True).scatter(doubtful, is_data.to_series())


def _joined(sheets: list[Sheet]) -> Sheet:
    first, frames = sheets[0], []
    for sheet in sheets:
        for has, lacks in ((first, sheet), (sheet, first)):
            if absent := [name for name in has.cells.columns if lacks.find(name) is None]:
                raise ValueError(f"{lacks.files[0]} lacks the column {absent[0]!r}, which {has.files[0]} has")
        frames.append(pl.DataFrame([sheet.cells[sheet.column(name)].alias(name) for name in first.cells.columns]))
    try:
        cells = pl.concat(frames, how="vertical_relaxed")
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"the files' columns differ in type: {error}") from error
    file_of = np.repeat(np.arange(len(sheets)), list(map(len, frames)))
    files, marks = [each.files[0] for each in sheets], [each.marks[0] for each in sheets]
    return Sheet(cells, files, marks, file_of, np.concatenate([each.row_of for each in sheets]))
