"""How long a user waits, from Python and from the command line: FedAvg on mlp, with 1,000 Fashion-MNIST clients."""

import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from measuring import SYSTEMS, print_table

_ROUNDS = 30
_MARKS = ("Imported", "Round 1/")
_EXTRAS = {
    "no checkpoints, one evaluation": (_ROUNDS, 0),
    "evaluating every round": (1, 0),
    "a checkpoint every round": (_ROUNDS, 1),
}


def show(fashion: Path, repeats: int) -> None:
    print("timing the start-up", file=sys.stderr)
    python = [sys.executable, SYSTEMS / "first_round.py", fashion]
    command = [sys.executable, "-m", "fedweave", "run", "--data", fashion, "--model", "mlp", "--method", "fedavg"]
    command += ["--set", "partition.clients=1000"]
    starts, whole = defaultdict(list), defaultdict(list)
    for _ in range(repeats):
        with TemporaryDirectory() as ours, TemporaryDirectory() as commands:
            for cache in ("cold", "warm"):  # the first run fills it
                starts[f"Python, {cache}"].append(_moments(python, ours))
                starts[f"`fedweave run`, {cache}"].append(_moments([*command, "--rounds", 1], commands))
            for name, (evaluations, checkpoints) in _EXTRAS.items():
                settings = ["--set", f"eval_every={evaluations}", "--set", f"checkpoint_every={checkpoints}"]
                whole[name].append(_moments([*command, "--rounds", _ROUNDS, *settings], commands))

    def cell(runs: list[dict[str, float]], mark: str) -> str:
        return f"{median(run[mark] for run in runs):.1f} s" if mark in runs[0] else ""

    header = ["Start-up, by kernel cache", "Imported", "First round trained and evaluated", "Process ended"]
    print_table(header, ([name, *(cell(runs, mark) for mark in (*_MARKS, "end"))] for name, runs in starts.items()))
    header = [f"`fedweave run`, {_ROUNDS} rounds", "Whole command"]
    print_table(header, ([name, cell(runs, "end")] for name, runs in whole.items()))


def _moments(command: list[object], kernel_cache: str) -> dict[str, float]:
    """Seconds from its launch to each mark in its output, and to its end."""
    words, moments, lines = list(map(str, command)), {}, []
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": kernel_cache}, "stderr": subprocess.STDOUT, "text": True}
    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, **options) as process:
            for line in process.stdout:
                lines.append(line)
                moments |= {mark: time.perf_counter() - start for mark in _MARKS if line.startswith(mark)}
        moments["end"] = time.perf_counter() - start
    if process.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{''.join(lines)}")
    return moments
