"""The commands and their options. Each imports what it needs when it runs, so that `--help` is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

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


@app.command()
def run(
    experiment: Annotated[
        Path | None, typer.Argument(metavar="EXPERIMENT.toml", help="Settings, which the options override.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="An NPZ file, or an IDX file or folder.")] = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The array of labels.")] = None,
    client: Annotated[str | None, typer.Option(metavar="COLUMN", help="The array of each row's client.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="See `fedweave list`. Default: mlp.")] = None,
    method: Annotated[str | None, typer.Option(metavar="PRESET", help="See `fedweave list`. Default: craft.")] = None,
    rounds: Annotated[int | None, typer.Option(metavar="N", help="Server steps. Default: 100.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Fixes the split and the training. Default: 0.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as partition.clients=50. Repeatable."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs.")] = None,
) -> None:
    """Train one method, and write a run folder.

    With no arguments, it trains CRAFT on handwritten digits that are split over skewed clients.
    """
    with _plain_errors():
        from fedweave.cli.training import train_and_show
        from fedweave.runs.reading import read_experiment

        options = {"data.path": data, "data.label": label, "data.client": client, "model.kind": model}
        given = options | {"method.preset": method, "rounds": rounds, "seed": seed}
        chosen = {key: value for key, value in given.items() if value is not None}
        train_and_show(read_experiment(experiment, chosen, assignments or ()), out and out.expanduser())


@app.command(name="list")
def list_choices() -> None:
    """Show the methods, models and partitions."""
    from fedweave.cli.listing import show_choices

    show_choices()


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
