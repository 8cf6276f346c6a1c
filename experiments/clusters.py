"""What clusters with different models gain from each other, and what they keep when heads and messages are lost."""

import argparse
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl
from running import HERE, SEEDS, on_all_cores, print_table

from fedweave.runs.clustering import Clustered
from fedweave.runs.reading import read_experiment


def scenarios(rounds: int) -> dict[str, dict[str, Any]]:
    gone = {"network.outages": [{"cluster": "west", "after": rounds // 4}]}
    lossy = {"network.message_loss": 0.2}
    return {
        "Each alone": {"network.graph": []},
        "On a ring": {},
        "20% of messages lost": lossy,
        "One head removed after a quarter": gone,
        "Both": gone | lossy,
    }


def figures(settings: dict[str, Any]) -> dict[str, float]:
    """Of the heads that are up at the end. Every class counts the same."""
    with warnings.catch_warnings(action="ignore"):  # clusters that are alone are no mistake here
        simulation = Clustered(read_experiment(HERE / "clusters.toml", {"workers": 1} | settings)).simulation
    simulation.run(lambda _: [])
    result = simulation.result()
    up = result.table.filter(~pl.col("down"))
    history = result.history.filter(pl.col("cluster").is_in(up["cluster"].to_list())).drop_nulls("accuracy")
    history = history.with_columns(classes=pl.mean_horizontal("^accuracy_class_.*$"))
    last = history.filter(pl.col("round") == pl.col("round").max())
    early = history.filter(pl.col("round") <= pl.col("round").max() // 4).filter(
        pl.col("round") == pl.col("round").max()
    )
    return {
        "All classes": 100 * last["classes"].mean(),
        "Worst head": 100 * last["classes"].min(),
        "Own clients": 100 * last["own_accuracy"].mean(),
        "All classes, after a quarter": 100 * early["classes"].mean(),
        "MB between heads": result.summary["bytes_to_heads"] / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    data, rows = str(parser.parse_args().data.absolute()), []
    cases = scenarios(read_experiment(HERE / "clusters.toml").rounds)
    found = on_all_cores(
        figures, [(own | {"data.path": data, "seed": seed},) for own in cases.values() for seed in SEEDS]
    )
    for at, name in enumerate(cases):
        runs = found[at * len(SEEDS) : (at + 1) * len(SEEDS)]
        means = {key: f"{fmean(run[key] for run in runs):.1f}" for key in runs[0]}
        rows.append(
            {"Scenario": name}
            | means
            | {"All classes, by seed": "; ".join(f"{run['All classes']:.1f}" for run in runs)}
        )
    print_table("The heads' accuracy in percent", rows)


if __name__ == "__main__":
    main()
