"""What `fedweave report` and `fedweave predict` show."""

import sys
from pathlib import Path

from fedweave.cli.comparing import show_findings
from fedweave.cli.progress import short_warnings
from fedweave.cli.terminal import printable, tell
from fedweave.core.files import as_csv, write_csv
from fedweave.report.page import FILE
from fedweave.runs.predicting import predictions
from fedweave.runs.reporting import report_of


def report_and_show(folders: list[Path], out: Path | None) -> None:
    out = out or (folders[0] if len(folders) == 1 else Path()) / FILE
    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the report is a web page, so its name must end in .html, and {out} does not")
    report = report_of(folders)
    report.save(out)
    show_findings(report.findings)
    tell("Report", out)


def predict_and_show(folder: Path, file: str, assignments: list[str], out: Path | None) -> None:
    if out and out.exists():
        raise ValueError(f"{out} already exists, and is never overwritten")
    if out and out.suffix.lower() != ".csv":
        raise ValueError(f"predictions are written as CSV, so the name must end in .csv, and {out} does not")
    with short_warnings():
        table = predictions(folder, file, {}, assignments)
    if out:
        write_csv(out, table)
        tell("Saved", f"{len(table):,} predictions in {out}")
    else:
        sys.stdout.buffer.write(printable(as_csv(table).decode()).encode() if sys.stdout.isatty() else as_csv(table))
