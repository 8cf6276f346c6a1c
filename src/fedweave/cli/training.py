"""What `fedweave run` shows."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from rich import box
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from fedweave.cli.terminal import complain, messages, results, tell
from fedweave.runs.experiment import Experiment
from fedweave.runs.run import Run
from fedweave.runtimes.simulator import Round

_MOST_WARNINGS = 10
_LOG_LINES = 10


def train_and_show(experiment: Experiment, folder: Path | None) -> None:
    with _short_warnings():
        run = Run(experiment, folder)
        _describe(run)
        try:
            with _progress(experiment.rounds) as advance:
                run.train(advance)
        except BaseException:
            if (run.folder.path / "summary.json").exists():
                tell("Stopped", f"the {len(run.result.history)} finished rounds are saved in {run.folder.path}")
            raise
    _conclude(run)


def _describe(run: Run) -> None:
    experiment, data, engine = run.experiment, run.data, run.simulation.engine
    sizes = [len(y) for _, y in data.train.values()]
    tested = sum(len(y) for _, y in (data.test or {}).values())
    rows = f"{sum(sizes):,} training and {tested:,} test rows of shape {'x'.join(map(str, data.shape))}"
    split = data.partition.kind if data.partition else f"by {experiment.data.client}"
    changes = "".join(f", {key} = {value}" for key, value in experiment.method.changes().items())
    tell("Data", f"{experiment.data.path}: {rows}, {len(data.classes)} classes")
    tell("Clients", f"{len(sizes):,} ({split}), with {min(sizes):,} to {max(sizes):,} training rows each")
    tell("Model", f"{experiment.model.kind}, {sum(values.numel() for values in run.model.parameters()):,} parameters")
    tell("Method", experiment.method.preset + changes)
    why = f", because {engine.reason}" if engine.path == "general" else ""
    tell("Engine", f"{engine.path} path on {run.simulation.workers} of this machine's cores{why}")


def _conclude(run: Run) -> None:
    history = run.result.history
    last = history.row(-1, named=True)
    if last.get("accuracy") is not None:
        columns = (Column(name, justify="right") for name in ("Mean", "Spread (std)", "Worst tenth"))
        table = Table("Client accuracy", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
        figures = (f"{last[name]:.3f}" for name in ("accuracy", "accuracy_std", "accuracy_worst10"))
        table.add_row(f"after round {last['round']}", *figures)
        results.print(table)
    if run.result.failures:
        tell("Left out", f"{len(run.result.failures):,} updates; clients.csv says whose, and why")
    tell("Trained", f"{last['round']:,} rounds in {history['seconds'].sum():.1f} s")
    tell("Saved", run.folder.path)


@contextmanager
def _progress(rounds: int) -> Iterator[Callable[[Round], None]]:
    """A bar on a terminal, and a few lines in a log."""
    columns = (
        TextColumn("Round"),
        MofNCompleteColumn(),
        BarColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=messages, transient=True, disable=not messages.is_interactive) as bar:
        task, latest = bar.add_task("", total=rounds), dict[str, float]()

        def advance(row: Round) -> None:
            latest.update({name: row[name] for name in ("train_loss", "accuracy") if row.get(name) is not None})
            figures = "  ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in latest.items())
            bar.update(task, completed=row["round"], description=figures)
            if bar.disable and row["round"] % math.ceil(rounds / _LOG_LINES) == 0:
                messages.print(f"Round {row['round']}/{rounds}  {figures}")

        yield advance


@contextmanager
def _short_warnings() -> Iterator[None]:
    shown = count(1)

    def show(message: Warning | str, *_: object, **__: object) -> None:
        number = next(shown)
        if number <= _MOST_WARNINGS:
            complain("Warning", f"{message}{'. No more warnings are shown.' if number == _MOST_WARNINGS else ''}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
