"""Accuracy, start-up and memory."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from measuring import PROBES, Target, figures_from, output_of, print_targets


def show(fashion: Path, repeats: int) -> None:
    print_targets([*_accuracy(repeats), *_command_line(fashion, repeats), *_memory()])


def _accuracy(seeds: int) -> Iterator[Target]:
    runs = [figures_from(sys.executable, PROBES, "accuracy", seed) for seed in range(seeds)]
    for round_, target in ((30, 0.80), (100, 0.865)):
        found = [run[round_ - 1] for run in runs]
        shown = ", ".join(f"{accuracy:.3f}" for accuracy in found)
        yield f"`craft` on mlp, accuracy at round {round_}, by seed", shown, f"{target}", min(found) >= target


def _command_line(fashion: Path, repeats: int) -> Iterator[Target]:
    def timed(*arguments: object) -> tuple[float, dict]:
        times, summary = [], {}
        for _ in range(repeats + 1):  # the first run fills the kernel cache
            with TemporaryDirectory() as folder:
                start = time.perf_counter()
                output_of(sys.executable, "-m", "fedweave", *arguments, cwd=folder)
                times.append(time.perf_counter() - start)
                for file in Path(folder).glob("runs/*/summary.json"):
                    summary = json.loads(file.read_text())
        return median(times[1:]), summary

    seconds, _ = timed("--help")
    yield "`fedweave --help`", f"{seconds:.2f} s", "0.5 s", seconds < 0.5
    seconds, run = timed("run")
    yield (
        "`fedweave run`",
        f"{run['accuracy']:.3f} in {seconds:.1f} s",
        "0.93 in 15 s",
        run["accuracy"] >= 0.93 and seconds <= 15,
    )
    seconds, run = timed("run", "--data", fashion, "--model", "mlp", "--set", "partition.clients=1000")
    found = f"{run['accuracy']:.3f} in {seconds:.1f} s, {run['engine']}"
    yield "`fedweave run` on Fashion-MNIST, 1,000 clients", found, "compiled", run["engine"] == "compiled"
    seconds = figures_from(sys.executable, PROBES, "split")
    yield "Dirichlet split of 70,000 rows, at least 160 each", f"{seconds:.3f} s", "1 s", seconds < 1


def _memory() -> Iterator[Target]:
    for preset in ("fedavg", "craft"):
        peak, early, late = figures_from(sys.executable, PROBES, "mlp_memory", preset)
        found = f"{peak:.2f} GB at most; {early:.2f} at round 20, {late:.2f} at 200"
        yield f"Memory, `{preset}` on mlp", found, "1.5 GB, flat", peak < 1.5 and late < 1.05 * early
    (_, early, small), (_, _, large) = (figures_from(sys.executable, PROBES, "large_memory", n) for n in (10, 200))
    found = f"{early:.2f} GB at round 20, {small:.2f} at 200; {large:.2f} with cohorts of 200"
    yield "Memory, `fedavg` on 5 million parameters, cohorts of 10", found, "flat", max(small, large) < 1.25 * early
