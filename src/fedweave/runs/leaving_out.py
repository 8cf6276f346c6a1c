"""Running an experiment that leaves one domain out at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from pathlib import Path

import polars as pl

from fedweave.core.errors import TrainingError
from fedweave.runs.experiment import Experiment
from fedweave.runs.folder import RunFolder, require_unused
from fedweave.runs.reading import with_settings
from fedweave.runs.run import Run, materials, owned_rows, simulation_of, with_absolute_paths
from fedweave.runtimes.leave_out import Generalisation, Study, Trial, domains_to_leave_out
from fedweave.runtimes.simulator import Round

Watch = Callable[[Run, str], AbstractContextManager[Callable[[Round], None]]]
"""Given a trial's run and its candidate, what to call after each of its rounds."""


class LeavingOut:
    """Every trial is a run with a folder of its own. An experiment that is refused leaves no folder behind."""

    outcome: Generalisation

    def __init__(self, experiment: Experiment, folder: Path | None) -> None:
        if folder:
            require_unused(folder)
        assert experiment.leave_out
        wanted, grid = experiment.leave_out.domains, experiment.leave_out.grid
        choices = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        self.candidates = {_label(each) or experiment.method.preset: _candidate(experiment, each) for each in choices}
        self._rows = owned_rows(experiment)
        known_as = f"domains of {least:,} rows or more" if (least := experiment.data.min_rows) > 1 else "domains"
        self.domains = domains_to_leave_out(self._rows.owners.names, None if wanted == "each" else wanted, known_as)
        for candidate in self.candidates:  # refuses now what would otherwise be refused hours from now
            trial = self._without(self.domains[0], candidate)
            simulation_of(trial, *materials(trial, self._rows))
        self._study, self._folders = Study(experiment), dict[tuple[str, str], str]()
        self.folder = RunFolder(folder, with_absolute_paths(experiment), None, f"{experiment.method.preset}-leave-out")

    def train(self, watch: Watch) -> None:
        """However it ends, the domains that finished are saved."""
        status = "failed"
        try:
            for domain in self.domains:
                self._study.add(domain, map(partial(self._attempt, watch, domain), self.candidates))
            status = "finished"
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            self._save(status)

    def _without(self, domain: int | str, candidate: str) -> Experiment:
        experiment = self.candidates[candidate]
        assert experiment.leave_out
        only = experiment.leave_out.model_copy(update={"domains": (domain,), "grid": {}})
        return experiment.model_copy(update={"leave_out": only})

    def _attempt(self, watch: Watch, domain: int | str, candidate: str) -> Trial:
        self._folders[str(domain), candidate] = name = f"trial-{len(self._folders) + 1}"
        run = Run(self._without(domain, candidate), self.folder.path / name, self._rows)
        assert run.data.unseen
        try:
            with watch(run, candidate) as on_round:
                run.train(on_round)
        except TrainingError as error:
            return Trial(candidate, run.result, run.data.unseen, error)
        return Trial(candidate, run.result, run.data.unseen)

    def _save(self, status: str) -> None:
        self.outcome = outcome = self._study.outcome()
        for file, table in (("domains.csv", outcome.domains), ("trials.csv", outcome.trials)):
            folders = [self._folders[key] for key in table.select("domain", "candidate").iter_rows()]
            self.folder.write_csv(file, table.with_columns(pl.Series("folder", folders, pl.String)))
        self.folder.write_summary(status, {"domains": len(outcome.domains), "accuracy": outcome.accuracy})


def _candidate(experiment: Experiment, settings: dict[str, object]) -> Experiment:
    try:
        return with_settings(experiment, settings)
    except ValueError as error:
        raise ValueError(f"leave_out.grid tries {_label(settings)}, but {error}") from None


def _label(settings: dict[str, object]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in settings.items())
