"""Scoring a model where the clients' rows are."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fedweave.core.errors import TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.randomness import derive
from fedweave.engine.clients import Clients
from fedweave.engine.engine import Engine
from fedweave.engine.scoring import Request
from fedweave.runtimes.scorers import finite_or_nan
from fedweave.runtimes.setup import Setup


class Marks(NamedTuple):
    """Of the clients that could be scored."""

    clients: np.ndarray
    sizes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    """As in the engine's `Scores`."""
    metrics: dict[str, tuple[np.ndarray, float]]
    """By name: each client's value, and that of all rows together."""


class Examiner(Protocol):
    def __call__(self, model: Snapshot, clients: np.ndarray, round_: int, states: Mapping[int, Any]) -> Marks:
        """Those in `states` are scored on their personal models."""


class EngineExaminer:
    def __init__(self, engine: Engine, test: Clients, setup: Setup, seed: int) -> None:
        self._engine, self._test, self._setup, self._seed = engine, test, setup, seed

    def __call__(self, model: Snapshot, clients: np.ndarray, round_: int, states: Mapping[int, Any]) -> Marks:
        test, setup, metrics = self._test, self._setup, {}
        request = Request(test.purpose, derive(self._seed, "test", round_), bool(setup.metrics))
        scores, classes, outputs = self._engine.evaluate(model, clients, request, states)
        has_rows = test.sizes[clients] > 0
        sizes = test.sizes[clients[has_rows]]
        if setup.metrics:
            output, target = map(torch.cat, zip(*(pair for own in outputs for pair in own), strict=True))
            for name in setup.metrics:
                try:
                    [pooled] = measured(setup, name, output, target, sizes.sum(keepdims=True))
                    metrics[name] = measured(setup, name, output, target, sizes), pooled
                except Exception as error:
                    problem = f"the metric {name} fails: {type(error).__name__}: {error}"
                    raise TrainingError(f"round {round_}: {problem}") from error
        return Marks(clients[has_rows], sizes, scores[has_rows], classes, metrics)


def measured(setup: Setup, metric: str, output: Tensor, target: Tensor, sizes: np.ndarray) -> np.ndarray:
    if unscale := setup.unscale:
        output, target = unscale(output), unscale(target)
    return finite_or_nan(setup.metrics[metric].by_client(output, target, sizes))
