"""A workload's rounds on the local engine, or on a private Ray. The mode is a preset's name, optionally with `+ray`."""

import json
import time

import psutil
import workloads
import xxhash
from torch.nn.utils import parameters_to_vector

import fedweave as fw

_WARM_UP = {"resnet20": 4, "mlp": 30}  # rounds, by which every actor has started and loaded its kernels


def cpu_seconds() -> float:
    """Of this process and all that it has started."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (own, *own.children(recursive=True)))


def main(name: str, rounds: int, cores: int, mode: str) -> None:
    work, (preset, _, ray), marks = workloads.load(name), mode.partition("+"), []
    first, local = _WARM_UP[name], fw.LocalSgd(lr=work.lr, batch_size=work.batch_size)
    method = fw.Method(schedule=fw.Sync(cohort=work.cohort), local=local, rule=fw.preset(preset).rule)

    def mark(row: fw.Round) -> None:
        if row["round"] in (first, first + rounds):
            marks.append(cpu_seconds())

    options = {"rounds": first + rounds, "workers": cores, "ray": "local" if ray else None, "on_round": mark}
    began = time.perf_counter()
    result = fw.simulate(work.model(), work.train, method=method, **options)
    whole, seconds = time.perf_counter() - began, result.history["seconds"][first:].sum()
    weights = xxhash.xxh3_64_hexdigest(parameters_to_vector(result.model.parameters()).detach().numpy().data)
    figures = {"seconds": seconds / rounds, "cpu": (marks[1] - marks[0]) / rounds, "rest": whole - seconds}
    print(json.dumps(figures | {"weights": weights}))


if __name__ == "__main__":
    main(*workloads.arguments())
