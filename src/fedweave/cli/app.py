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
Data = Annotated[str | None, typer.Option(metavar="PATH", help="An NPZ file, or IDX or SVHN files.")]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="The array of labels.")]
Client = Annotated[str | None, typer.Option(metavar="COLUMN", help="The array of each row's client.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="See `fedweave list`. Default: mlp.")]
Method = Annotated[str | None, typer.Option(metavar="PRESET", help="See `fedweave list`. Default: craft.")]
Rounds = Annotated[int | None, typer.Option(metavar="N", help="Server steps. Default: 100.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Fixes the split and the training. Default: 0.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as partition.clients=50. Repeatable."),
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write. Default: a new one in runs.")]

_KEYS = {
    "data": "data.path",
    "label": "data.label",
    "client": "data.client",
    "model": "model.kind",
    "method": "method.preset",
    "rounds": "rounds",
    "seed": "seed",
    "leave_out": "leave_out.domains",
}
"""The setting that each option stands for."""


@app.command()
def run(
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
    leave_out: Annotated[
        list[str] | None,
        typer.Option(metavar="DOMAIN", help="Test on this client after training on the others; or `each`. Repeatable."),
    ] = None,
) -> None:
    """Train one method, and write a run folder.

    With no arguments, it trains CRAFT on handwritten digits that are split over skewed clients.
    """
    with _plain_errors():
        from fedweave.cli.leaving_out import leave_out_and_show
        from fedweave.cli.training import train_and_show

        settings = _read(experiment, context, assignments)
        (leave_out_and_show if settings.leave_out else train_and_show)(settings, out and out.expanduser())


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
