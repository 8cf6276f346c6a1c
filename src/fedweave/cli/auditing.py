"""What `fedweave audit` shows."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl
from rich import box
from rich.table import Column, Table

from fedweave.cli.progress import progress, short_warnings
from fedweave.cli.terminal import results, tell
from fedweave.runs.audit.audit import SHEET, TABLE, Audit
from fedweave.runs.experiment import Experiment

_CASES = {"all": "Clients with all their rows", "one": "Clients with one row, the worst case"}


def audit_and_show(
    experiment: Experiment, folder: Path | None, sample: int, iterations: int, noises: Sequence[float]
) -> None:
    with short_warnings():
        audit = Audit(experiment, folder, sample, iterations, noises)
        for name in audit.defences:
            tell("Defence", f"{name}: training, then inverting updates")
            with progress(experiment.rounds, log_lines=1) as advance:
                audit.try_defence(name, advance)
    table = audit.table()
    costs = table.unique("defence", maintain_order=True).select("defence", "accuracy", "accuracy_cost")
    _show(
        "Over the last tenth of the rounds",
        ["Accuracy", "Cost"],
        [(name, *_shown(row, 3)) for name, *row in costs.rows()],
    )
    for case, title in _CASES.items():
        headers = ["PSNR, untrained", "PSNR, trained", "Labels, untrained", "Labels, trained"]
        _show(title, headers, _leaks(table.filter(pl.col("rows") == case)))
    results.print("A PSNR (in dB) above both controls means that inputs leak. A low one does not prove them safe.\n")
    sheet = f", and {SHEET}, which shows private data" if (audit.folder.path / SHEET).exists() else ""
    tell("Saved", f"{audit.folder.path}: {TABLE}{sheet}")


def _leaks(table: pl.DataFrame) -> list[tuple[str, ...]]:
    groups = table.partition_by("defence")
    rows = [(each["defence"][0], *_shown(each["psnr"], 1), *_shown(each["labels"], 2)) for each in groups]
    first = groups[0]
    rows.append(("control: a blind guess", *_shown(first["psnr_noise"], 1), *_shown(first["labels_guessed"], 2)))
    return [*rows, ("control: other clients", *_shown(first["psnr_other_clients"], 1))]


def _shown(values: Sequence[float | None] | pl.Series, digits: int) -> list[str]:
    return ["" if value is None else f"{value:.{digits}f}" for value in values]


def _show(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    columns = (Column(header.replace(", ", ",\n"), justify="right") for header in headers)
    table = Table("Defence", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    results.print(f"\n{title}", style="bold")
    results.print(table)
