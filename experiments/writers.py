"""Superquantile aggregation against FedAvg, on writers of digits that never train."""

import argparse
from pathlib import Path
from statistics import mean, stdev

from running import history_of, on_all_cores, print_table

_SEEDS = range(5)
_FEDAVG = {"method.preset": "fedavg"}
METHODS = {
    "FedAvg": _FEDAVG,
    "FedAvg, cohorts of 50": _FEDAVG | {"method.schedule.cohort": 50},
    **{f"Superquantile, theta {theta}": {"method.stages.superquantile.theta": theta} for theta in (0.8, 0.5, 0.1)},
}
_COLUMNS = {
    "Mean error, %": lambda last: 100 * (1 - last["accuracy"]),
    "90th percentile, %": lambda last: 100 * last["error_p90"],
    "Mean loss": lambda last: last["test_loss"],
    "Loss of the worst tenth": lambda last: last["test_loss_superquantile"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="NPZ", help="MNIST, with the arrays x, y and writer")
    data = {"data.path": str(parser.parse_args().data.absolute())}
    runs = [("writers.toml", data | changes | {"seed": seed}) for changes in METHODS.values() for seed in _SEEDS]
    histories, rows = iter(on_all_cores(history_of, runs)), []
    for name in METHODS:
        ends = [next(histories).row(-1, named=True) for _ in _SEEDS]
        figures = {title: [read(last) for last in ends] for title, read in _COLUMNS.items()}
        rows.append({"Method": name} | {key: f"{mean(each):.3f} ± {stdev(each):.3f}" for key, each in figures.items()})
    print_table("Held-out writers after the last round: mean ± standard deviation over seeds", rows)


if __name__ == "__main__":
    main()
