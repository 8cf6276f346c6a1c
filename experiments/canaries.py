"""An audit of epsilon with planted clients, and the same audit with most of the noise cut out.

Each canary owns one parameter that nothing else touches. A random half of them push theirs as hard as they can, and the
others send zeros. The attacker sees the final model, and guesses that a canary took part if its parameter has moved
past a threshold. No (epsilon, delta)-private run lets the true positive rate exceed e^epsilon times the false one plus
delta, so confidence limits on the two rates give a lower bound on epsilon.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from running import on_all_cores, print_table
from scipy.stats import beta
from torch import nn

import fedweave as fw
from fedweave.privacy.entropy import Stream

EPSILON, DELTA, CUT = 2.0, 1e-5, 0.1
MECHANISMS: dict[str, tuple[bool, dict[str, Any]]] = {
    "Synchronous, central noise, sampled": (False, {}),
    "Buffered, central noise": (True, {}),
    "Buffered, tree noise": (True, {"noise": "tree"}),
    "Buffered, distributed noise": (True, {"secure": True}),
}
"""Whether it is buffered, and its settings."""

_RISK = 0.025  # for each of the two rates, so that the bound holds with 95% confidence
_PUSH = 100.0  # far past the clip, so that a fault in clipping shows too


class Planted(fw.LocalSgd):
    takes_part: tuple[bool, ...]
    """For the first clients, which are the canaries."""

    def __call__(self, work: fw.Workspace, state: Any) -> Any:
        if work.client >= len(self.takes_part):
            return super().__call__(work, state)
        work.parameters(work.weights)[0][work.client] += _PUSH * self.takes_part[work.client]
        return state


@contextmanager
def noise_times(share: float) -> Iterator[None]:
    """Plants the fault: the samplers give less noise than the accountant is told."""
    normal, discrete = Stream.normal, Stream.discrete_gaussian
    with (
        patch.object(Stream, "normal", lambda own, count, size: normal(own, count, share * size)),
        patch.object(Stream, "discrete_gaussian", lambda own, count, size: discrete(own, count, share * size)),
    ):
        yield


def _run(mechanism: str, canaries: int, seed: int) -> tuple[np.ndarray, np.ndarray, float]:
    """How far the parameters of the canaries that took part have moved, the others', and the reported epsilon."""
    real = list(fw.load_clients("digits", private=True, partition=fw.Iid(clients=100)).train.values())
    takes_part = np.random.default_rng(seed).random(canaries) < 0.5
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model.register_parameter("planted", nn.Parameter(torch.zeros(canaries)))
    (is_buffered, settings), size = MECHANISMS[mechanism], (canaries + len(real)) // 8
    method = fw.Method(
        schedule=fw.Buffered(size=size, concurrency=size, exponent=0) if is_buffered else fw.Sync(cohort=size),
        local=Planted(takes_part=takes_part.tolist(), lr=0.01),
        privacy=fw.Privacy(epsilon=EPSILON, delta=DELTA, clip=1.0, **settings),
    )
    result = fw.simulate(
        model, real[:1] * canaries + real, method=method, rounds=8 if is_buffered else 32, seed=seed, workers=1
    )
    moved = result.model.planted.detach().numpy()
    return moved[takes_part], moved[~takes_part], result.epsilon


def lower_bounds(present: np.ndarray, absent: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, from Clopper and Pearson's limits."""
    hits, false = ((each[:, None] > thresholds).sum(0) for each in (present, absent))
    true_rate = np.nan_to_num(beta.ppf(_RISK, hits, len(present) - hits + 1))
    false_rate = np.nan_to_num(beta.ppf(1 - _RISK, false + 1, len(absent) - false), nan=1)
    return np.log(np.maximum((true_rate - DELTA) / false_rate, 1))


def audit(mechanism: str, canaries: int, noise: float) -> tuple[float, float]:
    """The lower bound and the reported epsilon. The threshold is chosen on a run of its own."""
    with noise_times(noise):
        (*trial, _), (*measured, reported) = (_run(mechanism, canaries, seed) for seed in (0, 1))
    thresholds = np.sort(trial[1])[len(trial[1]) // 2 :]
    best = thresholds[[lower_bounds(*trial, thresholds).argmax()]]
    return lower_bounds(*measured, best).item(), reported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--canaries", type=int, default=6000)
    canaries = parser.parse_args().canaries
    found = on_all_cores(audit, [(name, canaries, noise) for name in MECHANISMS for noise in (1.0, CUT)])
    rows = [
        {"Mechanism": name, "Reported ε": f"{reported:.3f}", "Lower bound": f"{sound:.2f}"}
        | {f"With {CUT:.0%} of the noise": f"{broken:.2f}"}
        for name, (sound, reported), (broken, _) in zip(MECHANISMS, found[::2], found[1::2], strict=True)
    ]
    print_table(f"{canaries:,} canaries, with 95% confidence", rows)


if __name__ == "__main__":
    main()
