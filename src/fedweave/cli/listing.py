"""What `fedweave list` shows."""

from collections.abc import Mapping

from rich.table import Table

from fedweave.cli.terminal import results
from fedweave.core.local import LocalProgram
from fedweave.core.parts import Rule, Stage
from fedweave.core.schedule import Schedule
from fedweave.core.settings import Part
from fedweave.data.partitions import Partition
from fedweave.methods.presets import PRESETS
from fedweave.models.catalogue import MODELS


def show_choices() -> None:
    _show("Methods (--method NAME)", {name: f"{preset.about}." for name, preset in PRESETS.items()})
    _show("\nSchedules (--set method.schedule=NAME)", _summaries(Schedule.kinds))
    _show("\nLocal programs (--set method.local=NAME)", _summaries(LocalProgram.kinds))
    _show("\nStages (--set method.stages=[NAME])", _summaries(Stage.kinds))
    _show("\nRules (--set method.rule=NAME)", _summaries(Rule.kinds))
    _show("\nModels (--model NAME)", _summaries(MODELS))
    _show("\nPartitions (--set partition=NAME, or --client COLUMN for the data's own)", _summaries(Partition.kinds))


def _summaries(kinds: Mapping[str, type[Part]]) -> dict[str, str]:
    return {kind.kind: str(kind.__doc__).partition("\n")[0] for kind in kinds.values()}


def _show(title: str, choices: Mapping[str, str]) -> None:
    table = Table(box=None, show_header=False)
    table.add_column(min_width=12, style="cyan")
    for row in choices.items():
        table.add_row(*row)
    results.print(title, style="bold")
    results.print(table)
