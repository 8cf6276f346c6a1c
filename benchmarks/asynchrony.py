"""FedBuff's trips a second beside FLSim's, the cost of an inversion, and a population of a million."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from statistics import median

import rivals
from measuring import PROBES, SYSTEMS, Target, figures_from, print_table, print_targets, verdict

_LEAD = {"mlp": 20, "lenet": 10}
_SIZES = (100, 10)
_TRIPS = 1000


def show(workloads: list[str], repeats: int, cores: int) -> None:
    if flsim := rivals.interpreter("flsim"):
        cases = product([workload for workload in workloads if workload in _LEAD], _SIZES)
        header = ["Workload", "Buffer", "Trips a second (accuracy)", "FLSim's", "Times FLSim", "Target"]
        print_table(header, [_against(flsim, *case, repeats, cores) for case in cases])
    else:
        print("flsim is not installed; --install-rivals installs it\n")
    print_targets([*_inversion(repeats), *_population(repeats)])


def _against(flsim: object, workload: str, size: int, repeats: int, cores: int) -> list[str]:
    """FLSim counts with the number of threads that suits it best."""
    print(f"timing FedBuff on {workload} with a buffer of {size}", file=sys.stderr)
    systems = [(sys.executable, "on_fedweave.py", cores), *((flsim, "on_flsim.py", threads) for threads in {1, cores})]
    runs = defaultdict(list)
    for _, system in product(range(repeats), systems):
        python, script, threads = system
        runs[system].append(figures_from(python, SYSTEMS / script, workload, 1 + _TRIPS // size, threads, size))
    ours, *theirs = ((size / median(run["seconds"] for run in each), each[0]["accuracy"]) for each in runs.values())
    lead, target = ours[0] / max(theirs)[0], _LEAD[workload]
    cells = [f"{rate:,.0f} ({accuracy:.2f})" for rate, accuracy in (ours, max(theirs))]
    return [workload, str(size), *cells, f"{lead:.1f}", f"{target}: {verdict(lead >= target)}"]


def _inversion(seeds: int) -> Iterator[Target]:
    runs = [figures_from(sys.executable, PROBES, "inversion", seed) for seed in range(seeds)]
    cold, warm = (", ".join(f"{run[at]:.3f}" for run in runs) for at in range(2))
    found = f"{warm} s; a first one {cold} s"
    yield "A warm inversion on LeNet, on one core, by seed", found, "0.15 s", max(run[1] for run in runs) <= 0.15


def _population(seeds: int) -> Iterator[Target]:
    runs = [[figures_from(sys.executable, PROBES, "lazy", n, seed) for n in (10**4, 10**6)] for seed in range(seeds)]
    peak = max(large[1] for _, large in runs)
    yield "Memory, 1,000,000 lazy clients with 1,000 in flight", f"{peak:.2f} GB at most", "4 GB", peak < 4
    small, large = (median(run[at][0] for run in runs) for at in range(2))
    found = f"{1000 * large:.2f} ms, against {1000 * small:.2f} with 10,000 clients"
    yield "A step of that run", found, "no growth", large < 1.2 * small
