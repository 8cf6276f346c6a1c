"""Measurements that need a fresh process. Each prints one line of JSON."""

import json
import resource
import statistics
import sys
import time

import numpy as np
import psutil
import torch
import workloads

import fedweave as fw


def accuracy(seed: str) -> list[float]:
    work = workloads.load("mlp")
    torch.manual_seed(int(seed))
    result = fw.simulate(work.model(), work.train, work.test, method="craft", rounds=100, seed=int(seed))
    return result.history["accuracy"].to_list()


def split() -> float:
    labels, partition = workloads.fashion_mnist()[1].numpy(), fw.Dirichlet(clients=100, alpha=0.1, min_rows=160)
    start = time.perf_counter()
    partition(labels, np.random.default_rng(0))
    return time.perf_counter() - start


def mlp_memory(preset: str) -> list[float]:
    work = workloads.load("mlp")
    return _memory(work.model(), work.train, work.test, method=preset)


def large_memory(cohort: str) -> list[float]:
    model = torch.nn.Sequential(torch.nn.Linear(1000, 5000), torch.nn.ReLU(), torch.nn.Linear(5000, 2))
    train = [(torch.randn(2, 1000), torch.arange(2)) for _ in range(200)]
    return _memory(model, train, method=fw.Method(schedule=fw.Sync(cohort=int(cohort))))


def inversion(seed: str) -> list[float]:
    """Mean seconds for the whole stage on one late update: a client's first, and its later ones."""
    work, times = workloads.load("lenet"), ([], [])

    class Timed(fw.Inversion):
        def __call__(self, updates, state=None):
            warm, start = bool(state and state.sets), time.perf_counter()
            result = super().__call__(updates, state)
            if updates.staleness.any():
                times[warm].append(time.perf_counter() - start)
            return result

    torch.manual_seed(int(seed))
    clients = [data for data in work.train if len(data[1]) >= 100][:20]
    schedule = fw.Delayed(cohort=4, delays={int(seed) % 20: 10})
    method = fw.Method(schedule=schedule, stages=[Timed(tolerance=0)])  # no fit stops early
    fw.simulate(work.model(), clients, method=method, rounds=110, seed=int(seed), workers=1)
    return [statistics.mean(each) for each in times]


def lazy(count: str, seed: str) -> list[float]:
    """Mean seconds per step once staleness has settled, and the peak GB."""
    x, y = workloads.fashion_mnist()

    def build(index: int) -> workloads.Pair:
        rows = np.random.default_rng(index).integers(len(y), size=40)
        return x[rows], y[rows]

    method = fw.Method(schedule=fw.Buffered(size=10, concurrency=1000))
    result = fw.simulate(workloads.mlp(), fw.LazyClients(int(count), build), method=method, rounds=1500, seed=int(seed))
    return [result.history["seconds"][500:].mean(), peak_bytes() / 1e9]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _memory(*arguments: object, method: object) -> list[float]:
    """GB in use: at the process's peak, and after rounds 20 and 200."""
    used: list[int] = []
    fw.simulate(
        *arguments, method=method, rounds=200, on_round=lambda _: used.append(psutil.Process().memory_info().rss)
    )
    return [size / 1e9 for size in (peak_bytes(), used[19], used[-1])]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
