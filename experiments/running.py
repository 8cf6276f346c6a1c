"""Running many experiments, one to a core, such that an interrupted study goes on where it stopped."""

import hashlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import polars as pl

import fedweave as fw
from fedweave.core.cores import available_cores
from fedweave.runs.reading import read_experiment
from fedweave.runs.run import materials
from fedweave.runtimes.simulator import Simulation

HERE = Path(__file__).resolve().parent
SEEDS = (0, 1, 2)

_KEPT = Path("runs/studies")


def history_of(file: str, settings: dict[str, Any]) -> pl.DataFrame:
    """Of the experiment in `file`, changed by settings with dotted keys. A run that diverges has a short one."""
    experiment = read_experiment(HERE / file, {"workers": 1} | settings)
    return kept(json.dumps(experiment.table()), lambda: materials(experiment).simulation(experiment))


def kept(name: str, make: Callable[[], Simulation]) -> pl.DataFrame:
    """The history of a run, which is made only if none of this name is on the disk."""
    file = _KEPT / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.parquet"
    if not file.exists():
        print(f"running {file.stem}", file=sys.stderr)
        simulation = make()
        try:
            with warnings.catch_warnings(action="ignore", category=fw.ClientWarning):
                simulation.run()
        except fw.TrainingError as error:
            print(error, file=sys.stderr)
        _KEPT.mkdir(parents=True, exist_ok=True)
        simulation.result().history.write_parquet(draft := file.with_suffix(f".{os.getpid()}.part"))
        draft.replace(file)
    return pl.read_parquet(file)


def on_all_cores(function: Callable[..., Any], arguments: Sequence[Iterable[Any]]) -> list[Any]:
    with ProcessPoolExecutor(available_cores(), get_context("spawn")) as pool:
        return list(pool.map(function, *zip(*arguments, strict=True)))


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    """In Markdown."""
    plain = {"tbl_hide_dataframe_shape": True, "tbl_hide_column_data_types": True, "tbl_formatting": "MARKDOWN"}
    with pl.Config(**plain, tbl_rows=-1, tbl_cols=-1, tbl_width_chars=-1, fmt_str_lengths=200):
        print(f"{title}\n\n{pl.DataFrame(rows)}\n", flush=True)
