"""Clients' own models."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from fedweave.core.flat import Snapshot, copy_model
from fedweave.engine.job import Job
from fedweave.runtimes.setbacks import warn


def trained_copy(job: Job, snapshot: Snapshot) -> nn.Module:
    model = copy_model(job.model)
    job.view.write(snapshot, model)
    return model


class PersonalModels(Mapping[Any, nn.Module]):
    """By client, for those that have one. Each is built when it is asked for."""

    def __init__(self, job: Job, model: Snapshot, states: Mapping[int, Any]) -> None:
        self._job, self._model = job, model
        own = sorted(states) if job.pipeline.local.defines("personal") else []
        self._states = {job.train.names[client]: states[client] for client in own if states[client] is not None}

    def __getitem__(self, client: Any) -> nn.Module:
        return trained_copy(self._job, self._job.pipeline.local.personal(self._model, self._states[client]))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __repr__(self) -> str:
        return f"PersonalModels({len(self)} clients)"


def states_by_client(job: Job, purpose: str) -> Callable[[Mapping[int, Any]], Mapping[int, Any]] | None:
    """How to find the states of test or validation clients among those of the training clients.

    Each is the training client of its name, or of its place in a list of the same length.
    """
    train, test = job.train.names, job.populations[purpose].names
    if not job.pipeline.local.defines("personal"):
        return None
    if isinstance(train, range) and train == test:
        return lambda states: states
    if isinstance(train, range) or isinstance(test, range):
        warn(
            f"train and {purpose} are not two dicts or two lists of one length, so {purpose} clients count as "
            "newcomers and are scored on the global model; name the clients in dicts to score their personal models"
        )
        return None
    places = {name: at for at, name in enumerate(test)}
    return lambda states: {places[train[client]]: own for client, own in states.items() if train[client] in places}
