"""Storing a run between two rounds, and refusing to go on with one that is no longer the same."""

import json
import re
import time
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from fedweave.core.batches import tensors_of
from fedweave.core.files import replacing
from fedweave.core.flat import Snapshot
from fedweave.core.randomness import borrowed_globals
from fedweave.core.server import ServerState
from fedweave.core.stored import NotStorable, raw_bytes, read_state, storable, write_state
from fedweave.engine.clients import Clients
from fedweave.engine.job import Job
from fedweave.engine.rows import DatasetRows, DriftingRows, Rows, known_labels
from fedweave.runtimes.metrics import Scored
from fedweave.runtimes.setbacks import Tally
from fedweave.runtimes.timeline import Trips

FILE = "checkpoint.safetensors"

_VERSION = 1
_SHARE = 0.02  # of the time; the rest of 5% is for the last checkpoint and the fingerprint
_LEAST_SECONDS = 1.0
_SLOW_DISK = 2e8  # bytes a second, until a faster write has been seen
_SAMPLED_ROWS = 1000
_FREE_TO_CHANGE = ("rounds", "workers", "engine", "target_accuracy", "checkpoint_every")


@storable
class Kept(NamedTuple):
    """What the result is made of."""

    round: int
    model: Snapshot
    scored: Scored | None
    clients: dict[int, Any]


@storable
@dataclass
class Progress:
    """All that a run has come to."""

    server: ServerState
    kept: Kept
    trips: Trips = field(default_factory=Trips)
    tally: Tally = field(default_factory=Tally)
    history: list[dict[str, Any]] = field(default_factory=list)
    stopped_of: int | None = None
    """If a callback stopped it, the rounds that it was to have. Asking for more goes on."""


class Checkpoints:
    """The one checkpoint of a run, which is replaced as often as its cost allows."""

    def __init__(self, folder: Path, job: Job, facts: dict[str, Any], every: int | None) -> None:
        """`facts` must be the same for a run to go on, but for those that do not change what a round does."""
        self._file, self._every = folder / FILE, every
        fixed = {key: value for key, value in facts.items() if key not in _FREE_TO_CHANGE}
        self._identity = fixed | {"model": _model_fingerprint(job)}
        self._start = xxhash.xxh3_128_hexdigest(raw_bytes(job.view.read(job.model).weights).data)
        self._began = self._written = time.perf_counter()
        self._spent = self._cost = 0.0
        self._round, self._seconds_a_byte = 0, 1 / _SLOW_DISK
        self._versions, self._vectors_per_client = (
            job.pipeline.schedule.versions_in_use,
            job.pipeline.local.vectors_per_client,
        )

    def read(self) -> Progress | None:
        if not self._file.exists():
            return None
        try:
            stored = read_state(self._file)
            version, identity, progress = stored["version"], stored["identity"], stored["progress"]
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{self._file} is damaged, or from a later fedweave; delete it to start the run again ({error})"
            ) from error
        if version > _VERSION:
            raise ValueError(f"{self._file} was written by a later fedweave; upgrade to go on with it")
        if changed := [key for key in identity | self._identity if identity.get(key) != self._identity.get(key)]:
            was = f" (it was {identity.get(changed[0])})" * (changed[0] not in ("data", "model"))
            raise ValueError(
                f"{self._file} is of another run: the {changed[0]} has changed{was}. Put that back, or start a new run"
            )
        if (start := stored["start"]) != self._start:  # as when a script does not seed its model
            warnings.warn(
                f"going on from {self._file}, whose run began with other weights than this model's", stacklevel=2
            )
        self._start = start
        progress.history, self._round = json.loads(stored["history"]), progress.server.version
        return progress

    def offer(self, progress: Progress) -> None:
        """Write it, if it is time to."""
        now, size = time.perf_counter(), self._size_of(progress)
        if self._every:
            is_due = progress.server.version % self._every == 0
        else:
            cost = max(self._cost, size * self._seconds_a_byte)
            is_due = now - self._written >= _LEAST_SECONDS and self._spent + cost <= _SHARE * (now - self._began)
        if is_due:
            self.write(progress)

    def write(self, progress: Progress) -> None:
        now, round_ = time.perf_counter(), progress.server.version
        if self._every == 0 or round_ == self._round:
            return
        history = json.dumps(progress.history, default=float)  # many times as fast as a state's own encoding
        lean = replace(progress, history=[])
        stored = {"version": _VERSION, "identity": self._identity, "start": self._start, "history": history}
        try:
            with replacing(self._file, private=True) as draft:  # inversion's state approximates clients' data
                write_state(stored | {"progress": lean}, draft)
        except NotStorable as error:
            warnings.warn(f"no checkpoints are written, so a resume would start again: {error}", stacklevel=2)
            self._every = 0
        self._round, self._written = round_, time.perf_counter()
        self._cost = self._written - now
        self._spent += self._cost
        self._seconds_a_byte = min(self._seconds_a_byte, self._cost / self._size_of(progress))

    def _size_of(self, progress: Progress) -> int:
        """Roughly. Clients' states can make it grow a hundredfold between two checkpoints."""
        state = progress.server
        return state.model.weights.nbytes * (self._versions + self._vectors_per_client * len(state.clients))


def fingerprint(clients: Clients) -> str:
    """Of every row in memory. Of rows that are computed, a sample has to do, and a Dataset's own `fingerprint`."""
    names = len(clients.names) if isinstance(clients.names, range) else list(map(str, clients.names))
    digest = xxhash.xxh3_128(json.dumps([names, clients.row_type]).encode())
    digest.update(clients.sizes.data)
    with borrowed_globals():
        for rows in filter(len, clients.rows.values()):
            digest.update(str(getattr(rows.data, "fingerprint", "")).encode())
            for values in _evidence(rows, clients):
                digest.update(raw_bytes(values).data)
    return digest.hexdigest()


def _evidence(rows: Rows, clients: Clients) -> list[Tensor]:
    if isinstance(rows, DriftingRows):
        return [rows.x, rows.y, rows.later, torch.tensor(float(rows.data.rate))]
    if isinstance(rows, DatasetRows):
        count = min(len(rows), max(_SAMPLED_ROWS // len(clients.rows), 1))
        x, y = rows.take(np.linspace(0, len(rows) - 1, count, dtype=int))
        return [*tensors_of(x), y if (labels := known_labels(rows)) is None else labels]
    x, y = rows.data
    return [*tensors_of(x), y]


def _model_fingerprint(job: Job) -> str:
    """Of the layers and the frozen weights. The others come from the checkpoint, so they may start anywhere."""
    modules = [each for each in job.model.modules() if not isinstance(each, torch.jit.ScriptModule)]
    layers = re.sub("0x[0-9a-f]+", "", repr([(type(module).__name__, module.extra_repr()) for module in modules]))
    digest = xxhash.xxh3_128(layers.encode())
    for name, parameter in job.model.named_parameters():
        digest.update(repr((name, parameter.shape, parameter.dtype, parameter.requires_grad)).encode())
        if not parameter.requires_grad:
            digest.update(raw_bytes(parameter.to_dense()).data)
    return digest.hexdigest()
