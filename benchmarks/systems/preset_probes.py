"""Every preset's round on one workload, and FedAvg's with extras, as multiples of FedAvg's. Prints one line of JSON.

python preset_probes.py WORKLOAD CORES

A schedule that steps on fewer updates than a cohort is counted per cohort's worth of updates.
"""

import json
import math
import sys
import warnings
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import workloads
from stopwatch import Stopwatch

import fedweave as fw
from fedweave.methods.presets import PRESETS

_UNTIMED, _LEAST_STEPS, _MOST_COHORTS, _ENOUGH_SECONDS = 2, 2, 6, 0.25
_FEDAVG_EVERY = 10  # cases, since the machine's speed drifts


def steps_of(work: workloads.Workload, preset: str, enough: float, **options: Any) -> tuple[list[float], str]:
    """The timed steps' seconds per cohort, and the engine's path."""
    method = fw.preset(preset)
    if isinstance(method.schedule, fw.Sync):
        method = method.model_copy(update={"schedule": fw.Sync(cohort=work.cohort)})
    steps = work.cohort / method.schedule.fitted(np.ones(len(work.train), bool)).most_updates
    rounds = _UNTIMED + math.ceil(_MOST_COHORTS * steps)
    watch = Stopwatch(_UNTIMED, rounds)

    def after(row: fw.Round) -> None:
        watch()
        if len(watch.seconds) >= _LEAST_STEPS and sum(watch.seconds) >= enough:
            row.stop()

    torch.manual_seed(0)
    result = fw.simulate(work.model(), work.train, method=method, rounds=rounds, on_round=after, **options)
    return [steps * each for each in watch.seconds], result.engine.path


def main(name: str, cores: int) -> None:
    warnings.simplefilter("ignore")
    work, baselines, timed, refused = workloads.load(name), [], {}, {}
    with TemporaryDirectory() as folder:
        cases = {preset: (preset, {}) for preset in PRESETS if preset != "fedavg"} | {
            "FedAvg, evaluating every client": ("fedavg", {"test": work.test}),
            "FedAvg, a checkpoint every round": ("fedavg", {"checkpoint": folder, "checkpoint_every": 1}),
            "FedAvg, on the general path": ("fedavg", {"engine": "general"}),
        }
        for at, (case, (preset, options)) in enumerate(cases.items()):
            if at % _FEDAVG_EVERY == 0:
                baselines.append(steps_of(work, "fedavg", math.inf, workers=cores)[0])
            try:
                timed[case] = steps_of(work, preset, _ENOUGH_SECONDS, workers=cores, **options)
            except (ValueError, fw.TrainingError) as error:
                refused[case] = {"refused": str(error)}
    fedavg = list(map(median, zip(*baselines, strict=True)))
    # A run that stopped early is compared with the same rounds of FedAvg, which have the same cohorts.
    found = refused | {
        case: {"ratio": mean(seconds) / mean(fedavg[: len(seconds)]), "path": path}
        for case, (seconds, path) in timed.items()
    }
    print(json.dumps({"fedavg": mean(fedavg), "cases": {case: found[case] for case in cases}}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
