"""What a server step costs, and what the methods for uneven clients add to a round."""

import sys
from collections.abc import Iterator
from statistics import median

from measuring import PROBES, SYSTEMS, Target, figures_from, print_table, print_targets

_SHAPES = ((100, 200_000), (30, 11_000_000))
_MOST_GRAMS = 1.75
_CROWD, _MOST_SECONDS = 1000, 10
_RULES = ("craft", "omg", "fedmgda", "fedfv", "fedlf", "config", "median", "trimmed-mean")
_PRESETS = ("superquantile", "fedprox", "fedsam", "ditto", "scaffold", "fedomg")
_STEPS = SYSTEMS / "steps.py"


def show(workloads: list[str], repeats: int) -> None:
    print_targets([*_against_gram(), *_crowd()])
    rows, targets = [], []
    for name in workloads:
        runs = [figures_from(sys.executable, PROBES, "presets", name, "fedavg", *_PRESETS) for _ in range(repeats)]
        ratios = {preset: median(run[preset][0] / run["fedavg"][0] for run in runs) for preset in _PRESETS}
        fedavg = f"{median(run['fedavg'][0] for run in runs) * 1e3:,.0f} ms"
        rows.append([name, fedavg, *(f"{ratios[preset]:.2f}" for preset in _PRESETS)])
        paths = {runs[0][preset][1] for preset in _PRESETS}
        targets.append((f"Engine path of all these, {name}", ", ".join(paths), "compiled", paths == {"compiled"}))
        ratio = ratios["superquantile"]
        targets.append((f"A superquantile round over a FedAvg round, {name}", f"{ratio:.2f}", "1", ratio <= 1))
    print_table(["Workload", "FedAvg round", *_PRESETS], rows)
    print_targets(targets)


def _against_gram() -> Iterator[Target]:
    for rows, columns in _SHAPES:
        shape, gram = f"{rows} by {columns:,}", figures_from(sys.executable, _STEPS, "gram", rows, columns)
        for rule in _RULES[:2]:
            seconds, extra = figures_from(sys.executable, _STEPS, rule, rows, columns)
            found = f"{seconds / gram:.2f} ({seconds * 1e3:,.0f} and {gram * 1e3:,.0f} ms)"
            yield (
                f"`{rule}` over a float64 Gram product, {shape}",
                found,
                f"{_MOST_GRAMS}",
                seconds <= _MOST_GRAMS * gram,
            )
            yield f"`{rule}`, extra memory over the matrix's, {shape}", f"{extra:.2f}", "no copy", extra < 0.5


def _crowd() -> Iterator[Target]:
    columns = _SHAPES[0][1]
    for rule in _RULES:
        seconds, _ = figures_from(sys.executable, _STEPS, rule, _CROWD, columns)
        yield f"`{rule}`, {_CROWD:,} by {columns:,}", f"{seconds:.1f} s", f"{_MOST_SECONDS} s", seconds < _MOST_SECONDS
