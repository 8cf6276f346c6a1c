"""The client trips that FedBuff, FedAvgM and FedAsync need to reach a target accuracy, each tuned alike."""

import argparse
import math
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from running import SEEDS, history_of, on_all_cores, print_table

_TUNING_SEED = 100
_BUDGET = 100_000
_LR, _MOMENTUM, _MIXING = "method.local.lr", "method.server.momentum", "method.schedule.mixing"
_RATES = (0.3, 0.1, 1.0, 0.03)

# Twelve settings each. Every client takes one step, so the server's rate would only repeat the client's.
_GRIDS = {
    "FedAsync, mixing models": {_LR: (10.0, 3.0, 30.0, 1.0), _MIXING: (0.03, 0.1, 0.01)},
    "FedAsync, applying updates": {_LR: (0.03, 0.1, 0.01, 0.3), _MOMENTUM: (0.0, 0.5, 0.9)},
    "FedAvgM": {_LR: _RATES, _MOMENTUM: (0.9, 0.8, 0.5)},
    "FedBuff": {_LR: _RATES, _MOMENTUM: (0.0, 0.5, 0.9)},
}


def _schedule(method: str, concurrency: int) -> tuple[dict[str, Any], int]:
    """Its settings, and the trips in one of its rounds."""
    return {
        "FedAsync, mixing models": ({"kind": "async", "concurrency": concurrency}, 1),
        "FedAsync, applying updates": ({"size": 1, "concurrency": concurrency}, 1),
        "FedAvgM": ({"kind": "sync", "cohort": concurrency}, concurrency),
        "FedBuff": ({"concurrency": concurrency}, 10),
    }[method]


def _reach(method: str, concurrency: int, settings: dict[str, Any], budget: float) -> dict[str, float]:
    """The first row of the history at the target. Every method is evaluated after each `concurrency` trips."""
    schedule, trips = _schedule(method, concurrency)
    length = {"rounds": int(budget) // trips, "eval_every": concurrency // trips, "method.schedule": schedule}
    history = history_of("buffering.toml", settings | length)
    last = history.row(-1, named=True) if len(history) else {}
    reached = (last.get("accuracy") or 0) >= settings["target_accuracy"]
    return {name: last[name] if reached else math.inf for name in ("trips", "virtual_time", "round")}


def _study(method: str, concurrency: int, common: dict[str, Any]) -> tuple[dict[str, float], list[dict[str, float]]]:
    """The best setting on a seed of its own, and its results on the others. A trial stops once it is beaten."""
    grid, best, fewest = _GRIDS[method], {}, math.inf
    for values in product(*grid.values()):
        trial = dict(zip(grid, values, strict=True))
        trips = _reach(method, concurrency, common | trial | {"seed": _TUNING_SEED}, min(fewest, _BUDGET))["trips"]
        if trips < fewest:
            best, fewest = trial, trips
    return best, [_reach(method, concurrency, common | best | {"seed": seed}, _BUDGET) for seed in SEEDS if best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--target", type=float, default=0.8)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1000], help="multiples of 10")
    options = parser.parse_args()
    common = {"data.path": str(options.data.absolute()), "target_accuracy": options.target}
    for concurrency in options.concurrency:
        studies = on_all_cores(_study, [(method, concurrency, common) for method in _GRIDS])
        means = [{name: fmean(run[name] for run in runs) for name in runs[0]} if runs else {} for _, runs in studies]
        rows, fedbuff = [], means[-1].get("trips", math.nan)
        for method, (best, runs), mean in reversed(list(zip(_GRIDS, studies, means, strict=True))):
            trips = [f"{run['trips']:,}" if run["trips"] <= _BUDGET else f"over {_BUDGET:,}" for run in runs]
            reached = mean.get("trips", math.inf) <= _BUDGET
            rows.append(
                {
                    "Method": method,
                    "Best setting": ", ".join(f"{key.rpartition('.')[2]} {value:g}" for key, value in best.items()),
                    "Trips, by seed": "; ".join(trips) or f"over {_BUDGET:,} at every setting",
                    "Times FedBuff's": f"{mean['trips'] / fedbuff:.1f}" if reached else "",
                    "Virtual time": f"{mean['virtual_time']:.1f}" if reached else "",
                    "Steps": f"{mean['round']:,.0f}" if reached else "",
                }
            )
        print_table(f"To an accuracy of {options.target}, with {concurrency:,} clients at once", rows)


if __name__ == "__main__":
    main()
