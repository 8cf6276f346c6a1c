"""What `fedweave run` shows when it leaves domains out."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path

from fedweave.cli.progress import progress, short_warnings
from fedweave.cli.terminal import printable, show_figures, tell
from fedweave.cli.training import describe
from fedweave.runs.experiment import Experiment
from fedweave.runs.leaving_out import LeavingOut
from fedweave.runs.run import Run
from fedweave.runtimes.simulator import Round

_LOG_LINES = 2


def leave_out_and_show(experiment: Experiment, folder: Path | None) -> None:
    with short_warnings():
        study, numbers = LeavingOut(experiment, folder), count(1)
        trials = len(study.domains) * len(study.candidates)

        def watch(run: Run, candidate: str) -> AbstractContextManager[Callable[[Round], None]]:
            assert run.experiment.leave_out
            if (number := next(numbers)) == 1:
                describe(run)
            tell("Trial", f"{number} of {trials}: without {run.experiment.leave_out.domains[0]}, {candidate}")
            return progress(run.experiment.rounds, _LOG_LINES)

        try:
            study.train(watch)
        except BaseException:
            tell("Stopped", f"the trials so far are saved in {study.folder.path}")
            raise
    _conclude(study)


def _conclude(study: LeavingOut) -> None:
    rows = [
        [printable(domain), str(round_), f"{validation:.3f}", f"{accuracy:.3f}"]
        for domain, _, round_, validation, _, accuracy, _ in study.outcome.domains.iter_rows()
    ]
    if len(rows) > 1:
        rows.append(["mean", "", "", f"{study.outcome.accuracy:.3f}"])
    show_figures("Held-out domain", ["Round", "Source accuracy", "Unseen accuracy"], rows)
    if len(study.candidates) > 1:
        for domain, candidate in study.outcome.domains.select("domain", "candidate").iter_rows():
            tell("Chosen", f"without {domain}: {candidate}")
    tell("Saved", study.folder.path)
