"""The settings that name files, which count from an experiment file's own folder."""

from pathlib import Path
from typing import Any

from fedweave.core import loading
from fedweave.data.sources import DIGITS
from fedweave.models.pretrained import IMAGENET
from fedweave.runs.tables import Table

FILES = {"data": ("path", DIGITS), "drift": ("path", DIGITS), "model": ("weights", IMAGENET)}
"""By table, its key that holds a path, and the word that stands for no file."""


def absolute(path: str, word: str, folder: Path) -> str:
    return path if path.lower() == word else str(folder.absolute() / Path(path).expanduser())


def anchored(table: Table, folder: Path) -> Table:
    """The same settings, with paths that hold anywhere."""
    table = dict(table)
    for name, (key, word) in FILES.items():
        if isinstance(inner := table.get(name), dict) and isinstance(path := inner.get(key), str) and path:
            table[name] = inner | {key: absolute(path, word, folder)}
    if isinstance(leave_out := table.get("leave_out"), dict) and isinstance(grid := leave_out.get("grid"), dict):
        table["leave_out"] = leave_out | {"grid": _with_weights(grid, folder)}
    return table | {name: _with_own_parts(table[name], folder) for name in ("method", "leave_out") if name in table}


def _with_weights(grid: Table, folder: Path) -> Table:
    if not isinstance(paths := grid.get("model.weights"), list):
        return grid
    return grid | {"model.weights": [absolute(str(path), IMAGENET, folder) for path in paths]}


def _with_own_parts(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _with_own_parts(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_own_parts(item, folder) for item in value]
    return loading.anchored(value, folder) if isinstance(value, str) and ".py:" in value else value
