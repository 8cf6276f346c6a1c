"""The time of one round, for every system on every workload."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import rivals
from measuring import SYSTEMS, figures_from, print_table, verdict

ROUNDS = {"mlp": 30, "lenet": 15, "cnn": 6, "resnet20": 5}

_LEAD = {"mlp": 4, "lenet": 4, "cnn": 1, "resnet20": 1}
_OURS = {
    "fedweave": "fedavg",
    "fedweave, CRAFT": "craft",
    "fedweave, evaluating every client": "fedavg+test",
    "fedweave, general path": "fedavg+general",
}


def show(workloads: list[str], repeats: int, cores: int) -> None:
    systems = {name: (Path(sys.executable), "on_fedweave.py", mode) for name, mode in _OURS.items()}
    systems["plain loop"] = Path(sys.executable), "plain_loop.py", "-"
    theirs = {}
    for rival, modes in rivals.MODES.items():
        if python := rivals.interpreter(rival):
            theirs |= {f"{rival}, {mode}": (python, f"on_{rival}.py", mode) for mode in modes}
        else:
            print(f"{rival} is not installed; --install-rivals installs it\n")
    systems |= theirs

    runs = defaultdict(list)
    for workload in workloads:
        for repeat in range(repeats):  # systems take turns, so that a busy moment is not one system's alone
            print(f"timing {workload}, {repeat + 1} of {repeats}", file=sys.stderr)
            for name, (python, script, mode) in systems.items():
                runs[name, workload].append(
                    figures_from(python, SYSTEMS / script, workload, ROUNDS[workload], cores, mode)
                )
    seconds = {key: median(run["seconds"] for run in each) for key, each in runs.items()}

    def cell(name: str, workload: str) -> str:
        return f"{1000 * seconds[name, workload]:,.1f} ({runs[name, workload][0]['accuracy']:.2f})"

    print_table(
        ["ms per round (accuracy)", *workloads], ([name, *(cell(name, w) for w in workloads)] for name in systems)
    )
    if theirs:
        leads = [("fedweave", "FedAvg", workload, _LEAD[workload]) for workload in workloads]
        leads += [("fedweave, CRAFT", "CRAFT", "mlp", 1)] * ("mlp" in workloads)
        rows = []
        for name, method, workload, target in leads:
            fastest = min(theirs, key=lambda rival: seconds[rival, workload])
            lead, over_plain = (seconds[other, workload] / seconds[name, workload] for other in (fastest, "plain loop"))
            rows.append(
                [
                    f"{method}, {workload}",
                    f"{over_plain:.1f}",
                    f"{lead:.1f} ({fastest})",
                    f"{target}: {verdict(lead >= target)}",
                ]
            )
        print_table(["Round", "Times the plain loop", "Times the fastest rival's FedAvg", "Target"], rows)
