"""The arithmetic in a workload's mean timed round, and the best float32 rate of one core. Prints one line of JSON."""

import json
import math
import time
import warnings
from statistics import mean

import torch
import workloads
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

_PRODUCTS = ((256, 256, 256), (384, 512, 512), (768, 768, 768))
_SECONDS_EACH = 0.04


def _convolution_backward(gradient: torch.Size, _: torch.Size, weight: torch.Size, *rest: object, **__: object) -> int:
    """Each of its two gradients costs a forward pass. torch's own formula ignores groups."""
    return 2 * math.prod(gradient) * math.prod(weight[1:]) * sum(rest[-1][:2])


def flops_of_a_row(work: workloads.Workload) -> float:
    """In the products of a forward and a backward pass, by the direct algorithm."""
    model, (x, y) = work.model(), (each[:2] for each in work.train[0])
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    # The counter does not see into the fused LSTM and attention.
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):  # noqa: SIM117
        with sdpa_kernel(SDPBackend.MATH), counter:
            workloads.loss(model(x), y).backward()
    return counter.get_total_flops() / len(y)


@torch.no_grad()
def peak_rate() -> float:
    """FLOPs a second in the fastest of some products. On AMD, torch's default is far slower than oneDNN's."""
    torch.set_num_threads(1)
    best = 0.0
    for rows, inner, columns in _PRODUCTS:
        pairs = [(torch.randn(rows, inner), torch.randn(columns, inner))]
        if torch.backends.mkldnn.is_available():
            pairs.append(tuple(each.to_mkldnn() for each in pairs[0]))
        for x, weight in pairs:
            deadline = time.perf_counter() + _SECONDS_EACH
            while (start := time.perf_counter()) < deadline:
                torch.nn.functional.linear(x, weight)
                best = max(best, 2 * rows * inner * columns / (time.perf_counter() - start))
    return best


def main(name: str, rounds: int, cores: int, mode: str) -> None:
    work = workloads.load(name)
    cohorts = map(work.cohort_of, range(work.untimed, work.rounds(rounds)))
    rows = mean(sum(len(work.train[client][1]) for client in cohort) for cohort in cohorts)
    print(json.dumps({"rows": rows, "flops": rows * work.epochs * flops_of_a_row(work), "rate": peak_rate()}))


if __name__ == "__main__":
    main(*workloads.arguments())
