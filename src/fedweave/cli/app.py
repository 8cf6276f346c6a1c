"""The commands and their options. Each imports what it needs when it runs, so that `--help` is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fedweave.runs.experiment import Experiment

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_REFUSED, _FAILED, _INTERRUPTED = 2, 1, 130


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"fedweave {version('fedweave')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning for clients that differ in data, domain and speed."""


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
    "leave_out": "leave_out.domains",
    "methods": "compare.methods",
    "seeds": "compare.seeds",
    "tune": "compare.tune",
    "metric": "compare.metric",
}
"""The setting that each option stands for."""


@app.command()
def run(
    context: typer.Context,
    experiment: File = None,
    data: Data = None,
    label: Label = None,
    client: Client = None,
    task: Task = None,
    model: Model = None,
    method: Method = None,
    rounds: Rounds = None,
    seed: Seed = None,
    assignments: Assignments = None,
    out: Out = None,
    leave_out: Annotated[
        list[str] | None,
        typer.Option(metavar="DOMAIN", help="Test on this client after training on the others; or `each`. Repeatable."),
    ] = None,
) -> None:
    """Train one method, and write a run folder.

    With no arguments, it trains CRAFT on handwritten digits that are split over skewed clients.
    """
    with _plain_errors():
        settings = _read(experiment, context, [*(assignments or ()), *["compare=none"] * bool(method)])
        _carry_out(settings, out and out.expanduser(), False)


@app.command()
def compare(
    context: typer.Context,
    experiment: File = None,
    data: Data = None,
    label: Label = None,
    client: Client = None,
    task: Task = None,
    model: Model = None,
    methods: Annotated[str | None, typer.Option(metavar="A,B,...", help="Presets; see `fedweave list`.")] = None,
    seeds: Seeds = None,
    tune: Annotated[
        int | None, typer.Option(metavar="N", help="Learning rates to try for each, on validation rows. Default: 0.")
    ] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="What to judge by. Default: accuracy.")] = None,
    rounds: Rounds = None,
    seed: Seed = None,
    assignments: Assignments = None,
    out: Out = None,
) -> None:
    """Find the method that serves the clients best.

    It runs each with several seeds, beside every client alone and all data pooled, and writes a report.
    """
    with _plain_errors():
        if not (methods or experiment) or not (settings := _read(experiment, context, assignments)).compare:
            raise ValueError("name the methods to compare, as in --methods fedavg,craft")
        _carry_out(settings, out and out.expanduser(), False)


@app.command()
def resume(
    folder: Folder,
    rounds: Annotated[int | None, typer.Option(metavar="N", help="Go on to this many rounds in all.")] = None,
    seeds: Seeds = None,
) -> None:
    """Go on with a run or comparison that was stopped, or extend one that finished."""
    with _plain_errors():
        from fedweave.runs.resuming import experiment_to_resume

        _carry_out(experiment_to_resume(folder.expanduser(), rounds, seeds), folder.expanduser(), True)


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="What `run` or `compare` wrote.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: report.html, in the folder if there is just one.")
    ] = None,
) -> None:
    """Write one page of results, which opens offline."""
    with _plain_errors():
        from fedweave.cli.results import report_and_show

        report_and_show([folder.expanduser() for folder in folders], out and out.expanduser())


@app.command()
def predict(
    folder: Folder,
    file: Annotated[str, typer.Argument(metavar="FILE", help="New rows, like the training data. They need no labels.")],
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="How to read it, such as data.sheet=May.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new CSV file. Default: standard output.")] = None,
) -> None:
    """Apply a run's model to a file, with the saved preprocessing and the labels' own names."""
    with _plain_errors():
        from fedweave.cli.results import predict_and_show

        predict_and_show(folder.expanduser(), file, assignments or [], out and out.expanduser())


@app.command()
def audit(
    context: typer.Context,
    experiment: File = None,
    data: Data = None,
    label: Label = None,
    client: Client = None,
    model: Model = None,
    method: Method = None,
    rounds: Rounds = None,
    seed: Seed = None,
    assignments: Assignments = None,
    out: Out = None,
    sample: Annotated[
        int, typer.Option(metavar="N", min=2, help="Clients to attack. Default: 5.", show_default=False)
    ] = 5,
    iterations: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="The most that one inversion takes. Default: 300.", show_default=False),
    ] = 300,
    noise: Annotated[
        list[float] | None,
        typer.Option(metavar="X", min=0, help="Noise to try, relative to the values sent. Repeatable. Default: 1."),
    ] = None,
) -> None:
    """Show what inverting their updates recovers of your simulated clients' data.

    It trains the experiment without a defence and with each of several, and inverts updates before and after.
    """
    with _plain_errors():
        from fedweave.cli.auditing import audit_and_show

        settings = _read(experiment, context, assignments)
        audit_and_show(settings, out and out.expanduser(), sample, iterations, noise or [1.0])


@app.command(name="list")
def list_choices() -> None:
    """Show the methods, their parts, the models and the partitions."""
    from fedweave.cli.listing import show_choices

    show_choices()


def _carry_out(settings: "Experiment", folder: Path | None, resumes: bool) -> None:
    from fedweave.cli.clustering import cluster_and_show
    from fedweave.cli.comparing import compare_and_show
    from fedweave.cli.leaving_out import leave_out_and_show
    from fedweave.cli.training import train_and_show

    studies = {"compare": compare_and_show, "leave_out": leave_out_and_show, "clusters": cluster_and_show}
    next((show for key, show in studies.items() if getattr(settings, key)), train_and_show)(settings, folder, resumes)


def _read(file: Path | None, context: typer.Context, assignments: list[str] | None) -> "Experiment":
    from fedweave.runs.reading import read_experiment

    values = {key: context.params.get(option) for option, key in _KEYS.items()}
    given = {key: value for key, value in values.items() if value not in (None, (), [])}
    return read_experiment(file, given, assignments or ())


@contextmanager
def _plain_errors() -> Iterator[None]:
    from fedweave.cli.terminal import complain
    from fedweave.core.errors import TrainingError

    try:
        yield
    except (ValueError, TrainingError, OSError, MemoryError) as error:
        complain("Error", str(error) or "out of memory")
        raise typer.Exit(_REFUSED if isinstance(error, ValueError) else _FAILED) from None
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
