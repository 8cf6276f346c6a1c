"""What several commands share: their options, and how they end on an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fedweave.runs.experiment import Experiment

_REFUSED, _FAILED, _INTERRUPTED = 2, 1, 130

File = Annotated[Path | None, typer.Argument(metavar="EXPERIMENT.toml", help="Settings, which the options override.")]
Data = Annotated[str | None, typer.Option(metavar="PATH", help="A table, an NPZ or text file, a folder, or hf:NAME.")]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="What to predict.")]
Client = Annotated[str | None, typer.Option(metavar="COLUMN", help="Whose each row is.")]
Task = Annotated[str | None, typer.Option(metavar="KIND", help="classification, regression or next-token.")]
Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="See `fedweave list`, or file.py:factory. Default: by the data.")
]
Method = Annotated[str | None, typer.Option(metavar="PRESET", help="See `fedweave list`. Default: craft.")]
Rounds = Annotated[int | None, typer.Option(metavar="N", help="Server steps. Default: 100.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Fixes the split and the training. Default: 0.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: cpu.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as partition.clients=50. Repeatable."),
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write. Default: a new one in runs.")]
Seeds = Annotated[int | None, typer.Option(metavar="N", help="Runs per method in a comparison. Default: 3.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="What `run` or `compare` wrote.")]

_KEYS = {
    "data": "data.path",
    "label": "data.label",
    "client": "data.client",
    "task": "data.task",
    "model": "model.kind",
    "method": "method.preset",
    "rounds": "rounds",
    "seed": "seed",
    "device": "device",
    "leave_out": "leave_out.domains",
    "methods": "compare.methods",
    "seeds": "compare.seeds",
    "tune": "compare.tune",
    "metric": "compare.metric",
}
"""The setting that each option stands for."""


def read_settings(file: Path | None, context: typer.Context, assignments: list[str] | None) -> Experiment:
    from fedweave.runs.reading import read_experiment

    values = {key: context.params.get(option) for option, key in _KEYS.items()}
    given = {key: value for key, value in values.items() if value not in (None, (), [])}
    return read_experiment(file, given, assignments or ())


@contextmanager
def plain_errors() -> Iterator[None]:
    from fedweave.cli.terminal import complain
    from fedweave.core.errors import TrainingError

    try:
        yield
    except (ValueError, TrainingError, OSError, MemoryError) as error:
        complain("Error", str(error) or "out of memory")
        raise typer.Exit(_REFUSED if isinstance(error, ValueError) else _FAILED) from None
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
