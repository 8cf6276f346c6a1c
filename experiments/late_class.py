"""What a class loses when its holders are late, and how much of that each method recovers."""

import argparse
import math
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import polars as pl
from running import SEEDS, history_of, on_all_cores, print_table

_FIRST_ROUND_COUNTED, _ROUNDS = 80, 200
_STAGE = "method.stages.inversion"
_BEST, _RAW = "No staleness", "Unweighted"
_METHODS: dict[str, dict[str, Any]] = {
    _BEST: {"method.preset": "fedavg", "clock.late.delay": 0},
    _RAW: {"method.preset": "fedavg"},
    "Staleness-weighted": {"method.preset": "fedavg", "method.stages": ["staleness-weights"]},
    "First-order": {"method.preset": "first-order"},
    "First-order, strength 400": {"method.preset": "first-order", "method.stages.first-order.strength": 400},
    "W-Pred": {"method.preset": "wpred"},
    "Tiers": {"method.preset": "fedat"},
    "Tiers, weighted by size": {"method.preset": "fedat", "method.schedule.weighting": "size"},
    "Inversion": {},
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "With the uniqueness test": {f"{_STAGE}.uniqueness": True},
    "With the switch back": {f"{_STAGE}.switch_back": True},
    "With the paper's estimate": {f"{_STAGE}.estimate": "replay"},
    "With L1, 32 rows and one gradient": {_STAGE: {"distance": "l1", "rows": 32, "gradients": 1}},
    "Matching the largest 5%": {f"{_STAGE}.keep": 0.05},
}


class Scenario(NamedTuple):
    title: str
    data: tuple[str, ...]
    methods: dict[str, dict[str, Any]]
    settings: dict[str, Any]


def _only(*names: str) -> dict[str, dict[str, Any]]:
    return {name: _METHODS[name] for name in names}


def _scenarios(usps: Path | None) -> dict[str, Scenario]:
    both, few = ("MNIST", "Fashion-MNIST"), _only(_BEST, _RAW, "Inversion")
    buffered = {"method.schedule": {"kind": "buffered", "concurrency": 40}, "clock.durations": "half-normal"}
    momentum = {"method.local": {"lr": 0.01, "batch_size": 20, "epochs": 1, "momentum": 0.9}}
    scenarios = {
        "late": Scenario("The holders of class 5 are 40 rounds late", both, _METHODS, {}),
        "harmless": Scenario(
            "Every client holds most classes", both, few, {"partition.alpha": 1, "clock.late.share": 0.3}
        ),
        "momentum": Scenario("One epoch in batches of 20, at rate 0.01 with momentum 0.9", both, few, momentum),
        "variants": Scenario("Other settings of inversion", ("Fashion-MNIST",), few | _VARIANTS, {}),
        "buffered": Scenario(
            "Under FedBuff, the holders of class 5 take 10 times as long",
            ("MNIST",),
            {_BEST: _METHODS[_BEST], "FedBuff": _METHODS[_RAW]} | _only("First-order", "W-Pred", "Inversion"),
            buffered | {"clock.late.delay": 9},
        ),
    }
    if usps:
        drift = {"drift.path": str(usps.absolute()), "drift.rate": 0.64}
        methods = _only(_BEST, _RAW, "Staleness-weighted", "Inversion")
        scenarios["drift"] = Scenario("MNIST turns into USPS over 200 rounds", ("MNIST",), methods, drift)
    return scenarios


def _accuracies(settings: dict[str, Any]) -> tuple[float, float]:
    """Of the late class, and over all clients. They are NaN if the run diverged."""
    history = history_of("late-class.toml", settings).filter(pl.col("round") >= _FIRST_ROUND_COUNTED)
    if history["round"].max() != _ROUNDS:
        return math.nan, math.nan
    return history.select("accuracy_class_5", "accuracy").mean().row(0)


def _show(scenario: Scenario, name: str, path: Path) -> None:
    runs = list(product(scenario.methods, SEEDS))
    common = scenario.settings | {"data.path": str(path.absolute())}
    results = on_all_cores(
        _accuracies, [(common | scenario.methods[method] | {"seed": seed},) for method, seed in runs]
    )
    late, overall = defaultdict(list), defaultdict(list)
    for (method, _), (of_class, of_all) in zip(runs, results, strict=True):
        late[method].append(of_class)
        overall[method].append(of_all)
    best, raw, *_ = map(fmean, late.values())
    rows = [
        {
            "Method": method,
            "Class 5": f"{fmean(late[method]):.3f}",
            "By seed": ", ".join(f"{accuracy:.3f}" for accuracy in late[method]),
            "Recovered": f"{(fmean(late[method]) - raw) / (best - raw):.0%}" if at > 1 and best - raw > 0.05 else "",
            "All classes": f"{fmean(overall[method]):.3f}",
        }
        for at, method in enumerate(scenario.methods)
    ]
    print_table(f"{scenario.title}: {name}", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, help="an NPZ file or IDX folder; without it, MNIST is left out")
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--usps", type=Path, help="an NPZ file, for the scenario with drift")
    parser.add_argument("--only", nargs="+", choices=_scenarios(Path()))
    options = parser.parse_args()
    paths = {"MNIST": options.mnist, "Fashion-MNIST": options.fashion}
    for key, scenario in _scenarios(options.usps).items():
        for name in scenario.data:
            if paths[name] and key in (options.only or [key]):
                _show(scenario, name, paths[name])


if __name__ == "__main__":
    main()
