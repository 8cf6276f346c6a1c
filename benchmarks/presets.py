"""What each preset, evaluation and checkpoints add to a FedAvg round."""

import sys
from statistics import median

from measuring import SYSTEMS, Target, figures_from, print_table, print_targets

WORKLOADS = ("mlp", "lenet", "cnn", "resnet20")

_COMPILED = ("superquantile", "fedprox", "fedsam", "ditto", "scaffold", "fedomg")


def show(workloads: list[str], repeats: int, cores: int) -> None:
    columns: dict[str, dict[str, str]] = {}
    targets: list[Target] = []
    for name in (each for each in workloads if each in WORKLOADS):
        print(f"timing the presets on {name}", file=sys.stderr)
        runs = [figures_from(sys.executable, SYSTEMS / "preset_probes.py", name, cores) for _ in range(repeats)]
        cases = runs[0]["cases"]
        ratios = {case: median(run["cases"][case]["ratio"] for run in runs) for case in cases if "ratio" in cases[case]}
        columns[name] = {"A FedAvg round": f"{1000 * median(run['fedavg'] for run in runs):,.1f} ms"} | {
            case: f"{ratios[case]:.2f}, {found['path']}" if case in ratios else "refused"
            for case, found in cases.items()
        }
        for case in cases.keys() - ratios.keys():
            print(f"{case} is refused on {name}: {cases[case]['refused']}", file=sys.stderr)
        paths, ratio = {cases[preset]["path"] for preset in _COMPILED}, ratios["superquantile"]
        targets += [
            (f"Engine path of {', '.join(_COMPILED)}, {name}", ", ".join(paths), "compiled", paths == {"compiled"}),
            (f"A superquantile round over a FedAvg round, {name}", f"{ratio:.2f}", "1", ratio <= 1),
        ]
    if columns:
        rows = ([case, *(column[case] for column in columns.values())] for case in next(iter(columns.values())))
        print_table(["Times a FedAvg round, and the path", *columns], rows)
        print_targets(targets)
