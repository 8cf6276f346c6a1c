"""What a folder's run may go on with."""

from pathlib import Path

from fedweave.core.files import read_json
from fedweave.runs.audit.audit import TABLE
from fedweave.runs.experiment import Experiment
from fedweave.runs.folder import DATA, EXPERIMENT, require_run
from fedweave.runs.reading import read_experiment


def experiment_to_resume(folder: Path, rounds: int | None, seeds: int | None) -> Experiment:
    require_run(folder)
    if (folder / TABLE).exists():
        raise ValueError(f"{folder} holds an audit, which cannot be resumed")
    if cluster := read_json(folder / DATA).get("cluster"):
        raise ValueError(
            f"{folder} holds the head of cluster {cluster}, which goes on only with the others; resume their folder"
        )
    if read_json(folder / DATA).get("deployed"):
        raise ValueError(f"{folder} holds a deployed run, which goes on with its sites: use fedweave deploy serve")
    saved = read_experiment(folder / EXPERIMENT)
    if seeds is not None and not saved.compare:
        raise ValueError(f"--seeds is for a comparison, and {folder} holds none")
    if saved.compare and seeds is not None and seeds < saved.compare.seeds:
        raise ValueError(f"{folder} has {saved.compare.seeds} seeds, and can only get more")
    if (saved.compare or saved.leave_out) and rounds is not None and rounds < saved.rounds:
        raise ValueError(f"the runs in {folder} have {saved.rounds:,} rounds, and can only get more")
    given = {"rounds": rounds, "compare.seeds": seeds}
    return read_experiment(folder / EXPERIMENT, {key: value for key, value in given.items() if value is not None})
