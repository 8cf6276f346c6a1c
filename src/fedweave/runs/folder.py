"""The run folder."""

import json
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import polars as pl
import safetensors.torch
import tomli_w
import torch

from fedweave.data.federation import Federation
from fedweave.runs.experiment import Experiment
from fedweave.runtimes.metrics import METRICS
from fedweave.runtimes.simulator import Result

FORMAT_VERSION = 1

_DEFAULT_PARENT = Path("runs")
_PERSONAL = "personal"
_STARTS_A_FORMULA = r"^([=+\-@\t\r'])"


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists and is not an empty folder; a run is never overwritten")


class RunFolder:
    """A folder that this run alone has claimed."""

    def __init__(self, folder: Path | None, experiment: Experiment, data: Federation | None, name: str) -> None:
        self._experiment = experiment
        try:
            self.path = folder or _new_folder(name)
            require_unused(self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / "experiment.toml").open("xb") as file:  # of two runs that got this far, one fails here
                tomli_w.dump(experiment.table(), file)
        except OSError as error:
            raise OSError(f"cannot make the run folder {folder or _DEFAULT_PARENT}: {error.strerror}") from error
        if data:
            preprocessing = data.preprocessing and asdict(data.preprocessing)
            inputs = {"shape": data.shape, "classes": data.classes, "vocabulary": data.vocabulary}
            self._write_json("data.json", inputs | {"preprocessing": preprocessing})

    def save(self, result: Result, status: str) -> None:
        """The summary comes last, so the other files are whole if it is there."""
        self.write_csv("history.csv", result.history)  # before the model, in case the disk fills
        files = {client: f"{_PERSONAL}/{at}.safetensors" for at, client in enumerate(result.personal)}
        self.write_csv("clients.csv", _with_files(result.clients, files) if files else result.clients)
        self._write_tensors("model.safetensors", shared := result.model.state_dict())
        for client, file in files.items():
            own = result.personal[client].state_dict().items()
            self._write_tensors(file, {name: values for name, values in own if not torch.equal(values, shared[name])})
        self.write_summary(status, _figures(result))

    def write_summary(self, status: str, figures: dict[str, Any]) -> None:
        summary = {"format_version": FORMAT_VERSION, "fedweave": version("fedweave"), "status": status}
        self._write_json("summary.json", summary | {"method": self._experiment.method.preset} | figures)

    def _write_tensors(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        self.write(name, safetensors.torch.save({key: each.contiguous().clone() for key, each in tensors.items()}))

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, (json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode())

    def write_csv(self, name: str, table: pl.DataFrame) -> None:
        as_text = pl.col(pl.String).str.replace(_STARTS_A_FORMULA, "'$1")
        self.write(name, table.with_columns(as_text).write_csv().encode())

    def write(self, name: str, content: bytes, private: bool = False) -> None:
        """A private file is never readable by anyone but its owner."""
        draft = self.path / f"{name}.part"
        try:
            draft.parent.mkdir(exist_ok=True)
            draft.touch(0o600 if private else 0o666, exist_ok=False)
            draft.write_bytes(content)
            draft.replace(self.path / name)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise OSError(f"cannot write {self.path / name}: {error.strerror}") from error


def _with_files(clients: pl.DataFrame, files: dict[Any, str]) -> pl.DataFrame:
    by_name = {str(client): file for client, file in files.items()}
    listed = [by_name.get(str(client)) for client in clients["client"]]
    return clients.with_columns(pl.Series("personal_model", listed, pl.String))


def _figures(result: Result) -> dict[str, Any]:
    last = result.history.row(-1, named=True) if len(result.history) else {}
    kept = result.history.row(result.round - 1, named=True) if result.round else {}
    return {
        "round": result.round,
        **{name: kept.get(name) for name in METRICS},
        "seconds": result.history["seconds"].sum() if last else 0.0,
        **{name: last.get(name, 0) for name in ("virtual_time", "trips", "bytes_sent")},
        "unfinished_trips": result.unfinished,
        "failed_updates": len(result.failures),
        "engine": result.engine.path,
        "epsilon": result.epsilon,
    }


def _new_folder(ending: str) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{ending}"
    _DEFAULT_PARENT.mkdir(exist_ok=True)
    for attempt in count(1):
        folder = _DEFAULT_PARENT / (name if attempt == 1 else f"{name}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder
