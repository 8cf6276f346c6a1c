"""A round on a private Ray, beside the same round on the local engine."""

import argparse
import sys
from collections import defaultdict
from statistics import median

from measuring import SYSTEMS, figures_from, print_table, verdict

_ROUNDS = {("resnet20", "fedavg"): 8, ("resnet20", "craft"): 8, ("mlp", "fedavg"): 50}
_MOST = {"resnet20": 1.15}


def show(repeats: int, cores: int) -> None:
    rows = []
    for (workload, preset), rounds in _ROUNDS.items():
        runs = defaultdict(list)
        for repeat in range(repeats):  # the two take turns, so that a busy moment is not one's alone
            print(f"timing {workload} with {preset}, {repeat + 1} of {repeats}", file=sys.stderr)
            for side, mode in (("local", preset), ("ray", f"{preset}+ray")):
                script = SYSTEMS / "on_fedweave_ray.py"
                runs[side].append(figures_from(sys.executable, script, workload, rounds, cores, mode))
        pairs = list(zip(runs["local"], runs["ray"], strict=True))
        wall, cpu = (median(ray[key] / local[key] for local, ray in pairs) for key in ("seconds", "cpu"))
        start = median(ray["rest"] - local["rest"] for local, ray in pairs)
        is_same, most = all(ray["weights"] == local["weights"] for local, ray in pairs), _MOST.get(workload)
        rows.append(
            [
                f"{workload}, {preset}",
                *(f"{1000 * median(run['seconds'] for run in own):,.1f}" for own in runs.values()),
                f"{wall:.2f}",
                f"{cpu:.2f}",
                f"{start:.1f}",
                "yes" if is_same else "NO",
                f"{most}: {verdict(wall <= most and is_same)}" if most else "",
            ]
        )
    header = ["Round", "Local, ms", "Ray, ms", "Ratio", "Of CPU time", "Extra to start, warm up and stop, s"]
    print_table([*header, "Same weights", "Target"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2)
    show(**vars(parser.parse_args()))
