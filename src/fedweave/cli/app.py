"""The commands and their options. Each imports what it needs when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedweave.cli.deploy import deploy
from fedweave.cli.options import (
    Assignments,
    Client,
    Data,
    Device,
    File,
    Folder,
    Label,
    Method,
    Model,
    Out,
    Rounds,
    Seed,
    Seeds,
    Task,
    plain_errors,
    read_settings,
)

if TYPE_CHECKING:
    from fedweave.runs.experiment import Experiment

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(deploy, name="deploy")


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
    device: Device = None,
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
    with plain_errors():
        settings = read_settings(experiment, context, [*(assignments or ()), *["compare=none"] * bool(method)])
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
    device: Device = None,
    assignments: Assignments = None,
    out: Out = None,
) -> None:
    """Find the method that serves the clients best.

    It runs each with several seeds, beside every client alone and all data pooled, and writes a report.
    """
    with plain_errors():
        if not (methods or experiment) or not (settings := read_settings(experiment, context, assignments)).compare:
            raise ValueError("name the methods to compare, as in --methods fedavg,craft")
        _carry_out(settings, out and out.expanduser(), False)


@app.command()
def resume(
    folder: Folder,
    rounds: Annotated[int | None, typer.Option(metavar="N", help="Go on to this many rounds in all.")] = None,
    seeds: Seeds = None,
) -> None:
    """Go on with a run or comparison that was stopped, or extend one that finished."""
    with plain_errors():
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
    with plain_errors():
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
    with plain_errors():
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
    with plain_errors():
        from fedweave.cli.auditing import audit_and_show

        settings = read_settings(experiment, context, assignments)
        audit_and_show(settings, out and out.expanduser(), sample, iterations, noise or [1.0])


@app.command(name="list")
def list_choices() -> None:
    """Show the methods, their parts, the models and the partitions."""
    from fedweave.cli.listing import show_choices

    show_choices()


def _carry_out(settings: Experiment, folder: Path | None, resumes: bool) -> None:
    from fedweave.cli.clustering import cluster_and_show
    from fedweave.cli.comparing import compare_and_show
    from fedweave.cli.leaving_out import leave_out_and_show
    from fedweave.cli.training import train_and_show

    studies = {"compare": compare_and_show, "leave_out": leave_out_and_show, "clusters": cluster_and_show}
    next((show for key, show in studies.items() if getattr(settings, key)), train_and_show)(settings, folder, resumes)
