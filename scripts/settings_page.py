"""Writes docs/settings.md from the classes that hold the settings."""

from collections.abc import Iterator
from pathlib import Path

import tomli_w

import fedweave as fw
from fedweave.core.settings import Part, Settings
from fedweave.data.partitions import Partition
from fedweave.data.settings import DataSettings
from fedweave.models.architecture import Architecture
from fedweave.runs.experiment import ClusterSettings, Compare, Experiment, LeaveOut, NetworkSettings

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"

_INTRODUCTION = """# Settings

Every key of an [experiment file](command-line.md#experiment-files). A part's settings are also the arguments of
its Python class. `scripts/settings_page.py` writes this page."""

_TABLES = {
    "[clock]": fw.Clock,
    "[clock.late]": fw.Late,
    "[data]": DataSettings,
    "[drift]": fw.Drift,
    "[augment]": fw.Augment,
    "[early_stopping]": fw.EarlyStopping,
    "[compare]": Compare,
    "[leave_out]": LeaveOut,
    "[method.privacy]": fw.Privacy,
    "[clusters.NAME]": ClusterSettings,
    "[network]": NetworkSettings,
    "[network.distillation]": fw.Distillation,
    "[[network.outages]]": fw.Outage,
}
_FAMILIES = {
    "[partition]": Partition,
    "[model]": Architecture,
    "[method.schedule]": fw.Schedule,
    "[method.local]": fw.LocalProgram,
    "[method.upload]": fw.Upload,
    "[[method.stages]]": fw.Stage,
    "[method.rule]": fw.Rule,
    "[method.server]": fw.ServerOptimizer,
}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def page() -> str:
    sections = [_INTRODUCTION, "## Top level", *_table(Experiment)]
    for table, settings in _TABLES.items():
        sections += [f"## `{table}`{_public_name(settings)}", *_table(settings)]
    for table, family in _FAMILIES.items():
        sections += [f"## `{table}`", *_kinds(family)]
    return "\n\n".join(sections) + "\n"


def _public_name(settings: type[Settings]) -> str:
    return f" (`fw.{settings.__name__}`)" if settings.__name__ in fw.__all__ else ""


def _kinds(family: type[Part]) -> Iterator[str]:
    for _, kind in sorted(family.kinds.items()):
        if kind.__module__.startswith("fedweave."):
            yield f'### `kind = "{kind.kind}"`{_public_name(kind)}'
            yield kind.__doc__.partition("\n")[0]
            yield from _table(kind)


def _table(settings: type[Settings]) -> Iterator[str]:
    rows = []
    for name, field in settings.model_fields.items():
        if not field.description:  # a table, which has a section of its own
            continue
        default = field.get_default(call_default_factory=True)
        default = None if field.is_required() or isinstance(default, Settings) else default
        written = " ".join(tomli_w.dumps({"a": [default]}).split())[6:-3] if default is not None else ""
        written = written.replace("[ ", "[").replace(", ]", "]")
        bounds = [
            f"{sign} {getattr(rule, key):g}"
            for rule in field.metadata
            for key, sign in _BOUNDS.items()
            if hasattr(rule, key)
        ]
        rows.append(f"| `{name}` | {written and f'`{written}`'} | {', '.join(bounds)} | {field.description} |")
    if rows:
        yield "\n".join(["| Key | Default | Range | Meaning |", "| --- | --- | --- | --- |", *rows])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
