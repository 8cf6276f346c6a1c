"""Auditing an experiment: each defence's cost in accuracy, and what it hides."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from torch import Tensor, nn

from fedweave.core.cores import available_cores, use_cores
from fedweave.core.files import write_bytes
from fedweave.core.local import Upload
from fedweave.core.randomness import generator
from fedweave.engine.rows import TensorRows, read_rows
from fedweave.methods.sparsify import Sparsify
from fedweave.runs.audit.attack import attack, single_rows
from fedweave.runs.audit.likeness import Likeness, likeness
from fedweave.runs.audit.sheet import draw_sheet
from fedweave.runs.experiment import Experiment
from fedweave.runs.folder import RunFolder, require_unused
from fedweave.runs.run import materials
from fedweave.runtimes.callbacks import Callbacks

TABLE, SHEET = "audit.csv", "recovered.png"


class Finding(NamedTuple):
    defence: str
    accuracy: float | None
    model: str
    rows: str
    likeness: Likeness


def defences(noises: Sequence[float], own: Upload | None) -> dict[str, Upload | None]:
    usual: dict[str, Upload | None] = {"none": None} | {f"{x:.0%} sparse": Sparsify(share=x) for x in (0.3, 0.95)}
    usual |= {f"95% sparse, noise {noise:g}": Sparsify(share=0.95, noise=noise) for noise in noises}
    return usual if own in usual.values() else usual | {"the experiment's": own}


class Audit:
    """One that is refused leaves no folder behind."""

    def __init__(
        self, experiment: Experiment, folder: Path | None, sample: int, iterations: int, noises: Sequence[float]
    ) -> None:
        if folder:
            require_unused(folder)
        if experiment.leave_out:
            raise ValueError(
                "an audit attacks the clients of one run, so it takes no leave_out; add --set leave_out=none"
            )
        if experiment.clusters or experiment.method.privacy or experiment.method.is_differential:
            raise ValueError(
                "an audit attacks the single, exact updates of one server, so it takes no privacy or clusters"
            )
        experiment = experiment.model_copy(update={"target_accuracy": None})  # it would hide the defences' cost
        self.defences, self.findings = defences(noises, experiment.method.upload), list[Finding]()
        self._made = materials(experiment)
        self._data, self._model = self._made.data, self._made.model
        if self._data.task != "classification" or experiment.loss not in (None, self._data.loss) or experiment.compare:
            raise ValueError("an audit attacks one method that classifies with the usual loss")
        if not all(isinstance(rows, tuple) and rows[0].is_floating_point() for rows in self._data.train.values()):
            raise ValueError("an audit needs features in memory; it takes no tokens and no lazy data")
        self._experiment, self._iterations = experiment, iterations
        order = generator(experiment.seed, "audited").permutation(len(self._data.train))
        clients: list[Any] = list(self._data.train.values())
        self._clients = list(islice((clients[at] for at in order if clients[at][0].isfinite().all()), sample))
        if not self._clients:
            raise ValueError("every client's data holds NaN or infinite values")
        values = [rows[0] for rows in self._clients]
        self._span = float(max(x.max() for x in values) - min(x.min() for x in values)) or 1.0
        simulation = self._made.simulation(experiment)
        list(self._attacks(self._model, experiment, 0, 1))  # refuses now what cannot be inverted
        self.folder = RunFolder(folder, "audit")
        with self.folder:
            self.folder.begin(self._made.resolved(experiment, simulation), simulation.fingerprint, self._data)

    def try_defence(self, name: str, on_round: Callbacks = None) -> None:
        """Train with this defence, attack the untrained and the trained model, and save all findings so far."""
        method = self._experiment.method.model_copy(update={"upload": self.defences[name]})
        experiment = self._experiment.model_copy(update={"method": method})
        simulation = self._made.simulation(experiment)
        simulation.run(on_round)
        result = simulation.result()
        rounds = len(result.history)
        accuracy = result.history.tail(math.ceil(rounds / 10)).select(pl.col("^accuracy$").mean())
        for stage, model, version in (("untrained", self._model, 0), ("trained", result.model, rounds)):
            for rows, found in self._attacks(model, experiment, version, self._iterations):
                self.findings.append(Finding(name, accuracy.item() if accuracy.width else None, stage, rows, found))
        self._save()

    def table(self) -> pl.DataFrame:
        undefended, rows = self.findings[0].accuracy, list[dict[str, Any]]()
        for defence, accuracy, model, held, (figures, _) in self.findings:
            cost = None if accuracy is None or undefended is None else undefended - accuracy
            rows.append(
                {"defence": defence, "accuracy": accuracy, "accuracy_cost": cost, "model": model, "rows": held}
                | figures
            )
        return pl.DataFrame(rows)

    def _attacks(
        self, model: nn.Module, experiment: Experiment, version: int, iterations: int
    ) -> Iterator[tuple[str, Likeness]]:
        whole = [_held(rows, version) for rows in self._clients]
        method, seed = experiment.method, experiment.seed
        for name, clients in (("all", whole), ("one", single_rows(whole, generator(seed, "audited row")))):
            with use_cores(experiment.workers or available_cores()):
                recovered = attack(model, clients, method, version, iterations, seed)
            yield name, likeness(recovered, self._span)

    def _save(self) -> None:
        self.folder.write_csv(TABLE, self.table())
        if len(self._data.shape) == 3 and self._data.shape[0] in (1, 3):
            panels: dict[str, dict[str, list[tuple[Tensor, Tensor]]]] = {}
            for each in self.findings:
                held = "all of a client's rows" if each.rows == "all" else "one row per client"
                panels.setdefault(f"The {each.model} model, {held}", {})[each.defence] = each.likeness.pairs
            write_bytes(self.folder.path / SHEET, draw_sheet(panels), private=True)


def _held(data: Any, version: int) -> tuple[Tensor, Tensor]:
    rows = read_rows(data, data[0].dtype, True).at(version)
    assert isinstance(rows, TensorRows)
    return rows.x, rows.y
