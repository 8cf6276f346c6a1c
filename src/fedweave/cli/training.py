"""What `fedweave run` shows."""

from pathlib import Path

import polars as pl
from rich.filesize import decimal

from fedweave.cli.progress import progress, short_warnings
from fedweave.cli.terminal import show_figures, tell
from fedweave.runs.experiment import Experiment
from fedweave.runs.run import Run
from fedweave.runtimes.evaluation import CLASS_COLUMN


def train_and_show(experiment: Experiment, folder: Path | None) -> None:
    with short_warnings():
        run = Run(experiment, folder)
        describe(run)
        try:
            with progress(experiment.rounds) as advance:
                run.train(advance)
        except BaseException:
            if (run.folder.path / "summary.json").exists():
                tell("Stopped", f"the {len(run.result.history)} finished rounds are saved in {run.folder.path}")
            raise
    _conclude(run)


def describe(run: Run) -> None:
    experiment, data, engine = run.experiment, run.data, run.simulation.engine
    sizes = [len(rows[1]) for rows in data.train.values()]
    tested = sum(len(rows[1]) for rows in (data.test or {}).values())
    rows = f"{sum(sizes):,} training and {tested:,} test rows of shape {'x'.join(map(str, data.shape))}"
    split = data.partition.kind if data.partition else f"by {experiment.data.client}"
    if experiment.data.min_rows > 1:
        split += f", without those under {experiment.data.min_rows:,} rows"
    each = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
    changes = "".join(f", {key} = {value}" for key, value in experiment.method.changes().items())
    tell("Data", f"{experiment.data.path}: {rows}, {len(data.classes)} classes")
    held_out = f"; {len(data.test):,} others only test" if data.test and experiment.data.test_clients else ""
    tell("Clients", f"{len(sizes):,} ({split}), with {each} training rows each{held_out}")
    if experiment.drift:
        tell("Drift", f"{experiment.drift.rate:g} of each client's rows a round give way to {experiment.drift.path}")
    if late := experiment.clock.late:
        holders = f"the {len(run.simulation.late):,} largest holders of class {late.label}"
        tell("Late", f"{holders} take {late.delay + 1:,} times as long")
    tell(
        "Model",
        f"{experiment.model.kind}, {sum(values.numel() for values in run.simulation.model.parameters()):,} parameters",
    )
    tell("Method", experiment.method.preset + changes)
    why = f", because {engine.reason}" if engine.path == "general" else ""
    tell("Engine", f"{engine.path} path on {run.simulation.workers} of this machine's cores{why}")


def _conclude(run: Run) -> None:
    history = run.result.history
    last = history.row(-1, named=True)
    if last.get("accuracy") is not None:
        figures = (f"{last[name]:.3f}" for name in ("accuracy", "accuracy_std", "accuracy_worst10"))
        row = f"after round {last['round']}", *figures
        show_figures("Client accuracy", ("Mean", "Spread (std)", "Worst tenth"), [row])
        tell("Errors", f"{last['error_p50']:.3f} for the median client, {last['error_p90']:.3f} at the 90th percentile")
    if last.get("test_loss") is not None:
        tail = f"{last['test_loss_superquantile']:.3f} over the worst {100 * run.experiment.tail:g}% of clients"
        tell("Loss", f"{last['test_loss']:.3f} on average, {tail}")
    if run.result.personal:
        scored = (
            "but the held-out ones are scored on the global one"
            if run.experiment.data.test_clients
            else "and are scored on it"
        )
        tell("Personal", f"{len(run.result.personal):,} clients have a model of their own, {scored}")
    if "conflict" in history.columns:
        tell("Conflict", f"a step moved against {history.select(pl.col('conflict').mean()).item():.1%} of its clients")
    by_class = {name.removeprefix(CLASS_COLUMN): value for name, value in last.items() if CLASS_COLUMN in name}
    if tested := sorted((value, name) for name, value in by_class.items() if value is not None):
        tell("Classes", "the worst are " + ", ".join(f"{name} ({value:.3f})" for value, name in tested[:3]))
    if (target := run.experiment.target_accuracy) is not None:
        tell("Target", f"{target:g} was {'' if run.experiment.reached(last['accuracy']) else 'not '}reached")
    tell("Trips", _trips(run))
    if run.result.failures:
        tell("Left out", f"{len(run.result.failures):,} updates; clients.csv says whose, and why")
    tell("Trained", f"{last['round']:,} round{'s' * (last['round'] > 1)} in {history['seconds'].sum():.1f} s")
    tell("Saved", run.folder.path)


def _trips(run: Run) -> str:
    history = run.result.history
    last, staleness = history.row(-1, named=True), history.select(pl.col("staleness").mean()).item()
    ended = f"{last['trips']:,} in a virtual time of {last['virtual_time']:,.1f}, {decimal(last['bytes_sent'])} sent"
    counts = {name: int(history[name].sum()) for name in ("lost", "discarded")} | {"unfinished": run.result.unfinished}
    others = [f"{count:,} {name}" for name, count in counts.items() if count]
    return "; ".join([ended, *others, *([f"mean staleness {staleness:.1f}"] if staleness else [])])
