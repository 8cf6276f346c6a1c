"""Writing an experiment, and the files that it names, into an app."""

import re
import shutil
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

import tomli_w

from fedweave.core.files import write_bytes
from fedweave.deploy.app import EXPERIMENT, PROJECT, ROSTER, Roster
from fedweave.runs.experiment import Experiment
from fedweave.runs.paths import with_absolute_paths

_OF_ONE_MACHINE = ("partition", "workers", "ray", "checkpoint_every")
_NAME_FILES = ("public", "tokenizer", "weights")
_PROJECT = {
    "project": {"name": "fedweave-federation", "version": "1.0.0"},
    "tool": {
        "flwr": {
            "app": {
                "publisher": "fedweave",
                "components": {"serverapp": "unapproved:app", "clientapp": "unapproved:app"},
            }
        }
    },
}
_UNAPPROVED = b'''"""Flower's own executor would run whatever a server sends, so this app does not run under it."""

raise SystemExit("start this party with `fedweave deploy serve` or `fedweave deploy join`, which check the app first")
'''


def pack(experiment: Experiment, roster: Roster, folder: Path) -> None:
    table = {key: value for key, value in with_absolute_paths(experiment).table().items() if key not in _OF_ONE_MACHINE}
    table["data"]["path"] = "each site's own"
    if experiment.method.server is None:  # the default follows the rule
        table["method"].pop("server", None)
    write_bytes(folder / EXPERIMENT, tomli_w.dumps(_Packer(folder).moved("", table)).encode())
    write_bytes(folder / ROSTER, roster.model_dump_json(indent=2, exclude_none=True).encode())
    write_bytes(folder / PROJECT, tomli_w.dumps(_PROJECT).encode())
    write_bytes(folder / "unapproved.py", _UNAPPROVED)


class _Packer:
    def __init__(self, app: Path) -> None:
        self._app, self._places = app, dict[Path, str]()

    def moved(self, key: str, value: Any) -> Any:
        """The same setting, naming copies within the app."""
        if isinstance(value, dict):
            return {name: self.moved(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.moved(key, item) for item in value]
        if isinstance(value, str) and (reference := re.fullmatch(r"(.+\.py):(\w+)", value)):
            return f"{self._code(Path(reference[1]))}:{reference[2]}"
        if isinstance(value, str) and key in _NAME_FILES and Path(value).is_absolute():
            return self._copy(Path(value), Path(value).parent)
        return value

    def _code(self, file: Path) -> str:
        """With the neighbours that it imports."""
        place, finder = self._copy(file, file.parent), ModuleFinder([str(file.parent)])
        try:
            finder.run_script(str(file))
        except SyntaxError as error:
            raise ValueError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
        for found in filter(None, (vars(module)["__file__"] for module in finder.modules.values())):
            self._copy(Path(found), file.parent)
        return place

    def _copy(self, path: Path, parent: Path) -> str:
        if not path.exists():
            raise ValueError(f"there is no file {path}")
        home = self._places.setdefault(parent, f"files-{len(self._places) + 1}")
        (copy := self._app / home / path.relative_to(parent)).parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy, dirs_exist_ok=True)
        else:
            shutil.copyfile(path, copy)
        return copy.relative_to(self._app).as_posix()
