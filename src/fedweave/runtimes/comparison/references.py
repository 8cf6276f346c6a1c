"""What federating is measured against: every client alone, and all data in one place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import ConcatDataset

from fedweave.core.drifting import Drifting
from fedweave.core.flat import Snapshot
from fedweave.core.local import LocalProgram
from fedweave.core.randomness import generator
from fedweave.core.workspace import Workspace
from fedweave.engine.clients import Population
from fedweave.engine.rows import DatasetRows, DictionaryRows, DriftingRows, Rows
from fedweave.methods.local.optimizer import LocalTorch
from fedweave.methods.local.sgd import LocalSgd
from fedweave.methods.method import Method
from fedweave.methods.schedules.sync import Sync
from fedweave.runtimes.clock import Clock
from fedweave.runtimes.settings import RunSettings
from fedweave.runtimes.setup import Setup, by_name

Arranged = tuple[Setup, Method, RunSettings]

_MOST_ALONE = 100
_LEAST_PASSES = 10


class Alone(LocalProgram):
    """Each client goes on from its own weights, and tells the server nothing."""

    vectors_per_client = 1
    inner: LocalProgram

    def __call__(self, work: Workspace, state: Snapshot | None) -> Snapshot:
        if state:
            work.load(state.weights, work.weights)
            work.load_buffers(state.buffers)
        self.inner(work, None)
        own = Snapshot(work.save(work.weights), work.save_buffers())
        work.blend(work.weights, 1.0, work.start)
        return own

    def personal(self, model: Snapshot, state: Snapshot) -> Snapshot:
        return Snapshot(state.weights, {**model.buffers, **state.buffers})


def plain_methods(methods: Sequence[Method]) -> list[Method]:
    """How the references may train: with each local optimizer that the methods have, less all that is federated."""
    cohort = max(each.schedule.most_updates or 0 for each in methods) or Sync().cohort
    plain: list[Method] = []
    for method in [each for each in methods if type(each.local) in (LocalSgd, LocalTorch)] or methods:
        kind = LocalTorch if isinstance(method.local, LocalTorch) else LocalSgd
        shared = {name: value for name, value in method.local if name in kind.model_fields and name != "proximal"}
        if (found := Method(schedule=Sync(cohort=cohort), local=kind(**shared))) not in plain:
            plain.append(found)
    return sorted(plain, key=lambda each: repr(each.local))


def are_own(rows: Population | None, train: Population) -> bool:
    """Whether each of these clients is one that trains."""
    if isinstance(train, Mapping) and isinstance(rows, Mapping):
        return rows.keys() <= train.keys()
    return isinstance(train, list | tuple) and isinstance(rows, list | tuple) and len(train) == len(rows)


def without_strangers(setup: Setup) -> Setup:
    """A client that is alone validates on rows of its own."""
    return setup if are_own(setup.validation, setup.train) else replace(setup, validation=None)


def alone(setup: Setup, method: Method, settings: RunSettings) -> Arranged:
    """Every client trains in every round. Of many clients a sample does, which keeps the cost that of a method."""
    setup = without_strangers(setup)
    names, sizes = list(by_name(setup.test)), {name: len(rows) for name, rows in setup.rows().items()}
    names = [name for name in names if sizes[name]]
    chosen = [names[at] for at in sorted(generator(settings.seed, "alone").permutation(len(names))[:_MOST_ALONE])]
    train, test, validation = (
        None if each is None else {name: own[name] for own in [by_name(each)] for name in chosen if name in own}
        for each in (setup.train, setup.test, setup.validation)
    )
    lonely = Method(schedule=Sync(cohort=len(chosen)), local=Alone(inner=method.local))
    return replace(setup, train=train, test=test, validation=validation), lonely, _unhindered(settings)  # type: ignore[arg-type]


def pooled(setup: Setup, method: Method, settings: RunSettings) -> Arranged:
    """A round is a pass over all rows. It gets as many as the method's clients make together, and at least ten."""
    clients = [rows for rows in setup.rows().values() if len(rows)]
    share = min((method.schedule.most_updates or len(clients)) / len(clients), 1)
    rounds = max(round(settings.rounds * share), min(settings.rounds, _LEAST_PASSES))
    everyone = replace(setup, train={"pooled": _joined(clients, settings.rounds / rounds)})
    return everyone, Method(local=method.local), _unhindered(settings).model_copy(update={"rounds": rounds})


def _unhindered(settings: RunSettings) -> RunSettings:
    return settings.model_copy(update={"clock": Clock(), "measure_conflict": False})


def _joined(clients: list[Rows], pace: float) -> Any:
    if any(isinstance(rows, DatasetRows) for rows in clients):
        return ConcatDataset([_as_dataset(rows) for rows in clients])
    first, parts = clients[0], list[Any](rows.data for rows in clients)
    if isinstance(first, DictionaryRows):
        inputs = {key: torch.cat([x[key] for x, _ in parts]) for key in first.data[0]}
        return inputs, torch.cat([y for _, y in parts])
    x, y = (torch.cat([part[at] for part in parts]) for at in (0, 1))
    if not all(isinstance(rows, DriftingRows) for rows in clients):
        return x, y
    return Drifting(x, y, torch.cat([part.later for part in parts]), pace * sum(part.rate for part in parts))


def _as_dataset(rows: Rows) -> Any:
    return rows.data if isinstance(rows, DatasetRows) else torch.utils.data.StackDataset(*rows.data[:2])
