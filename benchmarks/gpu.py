"""A round on a GPU, against a plain PyTorch loop on the same GPU.

python benchmarks/gpu.py [WORKLOAD ...] [--device cuda] [--rounds 40]

The clients have the usual workloads' shapes, split and cohorts, but random pixels, so nothing has to be installed.
Both sides use float32 without TF32. It fails if a workload misses the target, or if its result is not autograd's.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import fedweave as fw

sys.path.insert(0, str(Path(__file__).parent / "systems"))
from workloads import Workload, dirichlet_clients, lenet, mlp, resnet20

TARGET = 10
TOLERANCE = 1e-2  # of a round's step; rounding tips some ReLUs, and the later steps carry that on
UNTIMED = 5
WORKLOADS = {
    "mlp": (mlp, (70_000, 1, 28, 28), 1000, 100),
    "lenet": (lenet, (70_000, 1, 28, 28), 1000, 100),
    "resnet20": (resnet20, (20_000, 3, 32, 32), 300, 30),
}


def load(name: str) -> Workload:
    model, shape, clients, cohort = WORKLOADS[name]
    torch.manual_seed(0)
    train, test = dirichlet_clients((torch.randn(shape), torch.arange(shape[0]) % 10), clients)
    return Workload(model, train, test, cohort=cohort, batch_size=20, lr=0.05)


def plain_loop(work: Workload, device: str, rounds: int) -> list[float]:
    """Its data is on the device, it waits only at a round's end, and cuDNN picks its fastest algorithms beforehand."""
    model, train = work.model().to(device), [(x.to(device), y.to(device)) for x, y in work.train]
    parameters, seconds = list(model.parameters()), []
    shared = [each.detach().clone() for each in parameters]
    x, y = max(train, key=lambda pair: len(pair[1]))
    for size in range(1, work.batch_size + 1):
        torch.autograd.grad(cross_entropy(model(x[:size]), y[:size]), parameters)
    for round_ in range(rounds):
        start, cohort = time.perf_counter(), [train[at] for at in work.cohort_of(round_)]
        samples, mean = sum(len(y) for _, y in cohort), [torch.zeros_like(each) for each in parameters]
        for x, y in cohort:
            with torch.no_grad():
                torch._foreach_copy_(parameters, shared)
            order = torch.randperm(len(y), device=device)
            for inputs, targets in zip(x[order].split(work.batch_size), y[order].split(work.batch_size), strict=True):
                gradients = torch.autograd.grad(cross_entropy(model(inputs), targets), parameters)
                with torch.no_grad():
                    torch._foreach_add_(parameters, gradients, alpha=-work.lr)
            with torch.no_grad():
                torch._foreach_add_(mean, parameters, alpha=len(y) / samples)
        shared = mean
        torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return seconds


def simulate(work: Workload, rule: str, test=None, **settings) -> fw.Result:
    class SameCohorts(fw.Sync):
        def select(self, roster, state):
            return work.cohort_of(roster.version), state

    local = fw.LocalSgd(lr=work.lr, batch_size=work.batch_size)
    method = fw.Method(schedule=SameCohorts(cohort=work.cohort), local=local, rule=fw.preset(rule).rule)
    torch.manual_seed(0)
    return fw.simulate(work.model(), work.train, test, method=method, **settings)


def error(work: Workload, device: str) -> float:
    """How far one stacked round ends from one of autograd on each client alone, relative to that round's step."""
    torch.manual_seed(0)
    models = [work.model()]
    models += [simulate(work, "fedavg", rounds=1, device=device, engine=own).model for own in ("general", "stacked")]
    start, expected, found = (parameters_to_vector(model.parameters()).detach() for model in models)
    return float(found.dist(expected) / expected.dist(start))


def milliseconds(seconds) -> float:
    """The mean, which includes the graphs that later rounds still capture."""
    return 1000 * statistics.mean(list(seconds)[UNTIMED:])


def measure(name: str, device: str, rounds: int) -> bool:
    work, began = load(name), time.perf_counter()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    settings = {"rounds": UNTIMED + rounds, "device": device, "engine": "stacked"}
    seconds = simulate(work, "fedavg", **settings).history["seconds"]
    start_up, peak = time.perf_counter() - began - seconds[1:].sum(), torch.cuda.max_memory_reserved(device)
    craft, tested = (simulate(work, *own, **settings).history["seconds"] for own in (["craft"], ["fedavg", work.test]))
    distance, plain = error(work, device), milliseconds(plain_loop(work, device, UNTIMED + rounds))
    gain = plain / milliseconds(seconds)
    print(
        f"| {name} | {plain:.1f} | {milliseconds(seconds):.1f} | {gain:.1f} | {milliseconds(craft):.1f} "
        f"| {milliseconds(tested):.1f} | {start_up:.1f} | {peak / 1e9:.1f} | {distance:.0e} |",
        flush=True,
    )
    return gain >= TARGET and distance <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=40, help=f"timed, after {UNTIMED} that are not")
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True  # for the plain loop; fedweave turns it off while it works
    print(f"{torch.cuda.get_device_name(given.device)}, torch {torch.__version__}, float32 without TF32\n")
    print("| | Plain loop, ms | FedAvg, ms | Gain | CRAFT, ms | With evaluation, ms | Start, s | Peak, GB | Error |")
    print("| --- " * 9 + "|")
    missed = [name for name in given.workloads or WORKLOADS if not measure(name, given.device, given.rounds)]
    sys.exit(f"under {TARGET} times the plain loop, or not autograd's result: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
