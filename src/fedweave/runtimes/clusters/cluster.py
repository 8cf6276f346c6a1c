"""A cluster as users give it, and the run that its head makes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fedweave.core.batches import Inputs
from fedweave.data.federation import Federation, Fitted
from fedweave.engine.augmenting import Augmentation
from fedweave.engine.clients import Population
from fedweave.engine.losses import Loss
from fedweave.methods.method import Method
from fedweave.runtimes.clock import Clock
from fedweave.runtimes.scorers import GivenMetrics
from fedweave.runtimes.setup import Setup, by_name, setup_of

DEFAULT_PRESET = "fedbuff"


@dataclass(frozen=True, repr=False)
class Cluster:
    """A head and its clients. All but `family`, `mass` and `public` are as in `simulate`."""

    model: nn.Module
    train: Population | Federation
    test: Population | None = None
    method: Method | str = DEFAULT_PRESET
    family: str | None = None
    """Heads of one family average their weights. Default: those whose models and starting weights are the same."""
    mass: float = 1.0
    """Its weight in every mean. It is published, so under differential privacy it must not be a count of rows."""
    public: Inputs | None = None
    """The public rows, in their order, where this model takes its inputs in a form of its own."""
    loss: Loss | str | None = None
    metrics: GivenMetrics | None = None
    augment: Augmentation | None = None
    clock: Clock | None = None

    def __post_init__(self) -> None:
        if not 0 < self.mass < math.inf:
            raise ValueError(f"a cluster's mass must be positive and finite, not {self.mass}")

    def setup(self) -> Setup:
        return setup_of(self.model, self.train, self.test, None, self.loss, self.augment, self.metrics)


def tested_on_all(setups: Mapping[str, Setup], apart: set[str], test: Population | None) -> dict[str, Setup]:
    """Each head is scored on `test`, or else on the test clients of all clusters, with its own marked as its home.

    Those that are `apart`, or whose clients are built as needed, keep to their own.
    """
    if test is not None:
        return {name: each if name in apart else replace(each, test=test) for name, each in setups.items()}
    listed = {name: each for name, each in setups.items() if name not in apart and _is_listed(each)}
    names = [{*by_name(each.train), *by_name(each.test or ())} for each in listed.values()]
    are_distinct = sum(map(len, names)) == len(set[Any]().union(*names))

    def named(cluster: str, population: Any) -> Any:
        own = {
            client if are_distinct else f"{cluster}/{client}": rows
            for client, rows in by_name(population or ()).items()
        }
        return Fitted(own) if isinstance(population, Fitted) else own

    trains, tests = (
        {name: named(name, getattr(each, part)) for name, each in listed.items()} for part in ("train", "test")
    )
    everyone = {client: rows for own in tests.values() for client, rows in own.items()} or None
    homes = {client: name for part in (trains, tests) for name, own in part.items() for client in own}
    joined = {
        name: replace(each, train=trains[name], test=everyone, domains=homes, home=name)
        for name, each in listed.items()
    }
    return dict(setups) | joined


def _is_listed(setup: Setup) -> bool:
    return not setup.is_lazy and isinstance(setup.test, list | tuple | Mapping | None)
