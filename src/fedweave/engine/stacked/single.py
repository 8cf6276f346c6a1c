"""The worker that takes clients one at a time on the device, and scores them there."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from fedweave.core.batches import each, forward, logits_of
from fedweave.core.errors import blaming
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Task
from fedweave.core.randomness import borrowed_globals, derive
from fedweave.core.workspace import Batch
from fedweave.engine.activations import activation_bytes
from fedweave.engine.general.worker import GeneralWorker
from fedweave.engine.job import Job
from fedweave.engine.losses import Loss, plainly
from fedweave.engine.rows import Rows
from fedweave.engine.scoring import Describe, Piece, Scores
from fedweave.engine.stacked.device import memory_of, seed_device, sent
from fedweave.engine.stacked.pool import Pool

_LARGEST_PASS = 8192  # rows
_SHARE_OF_MEMORY = 0.02


class DeviceWorker(GeneralWorker):
    """Raises a `ValueError` for a model that does not run on the device."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.pool = Pool(job)
        self.row_bytes = activation_bytes(job) + job.output_bytes + 1
        self._pass = int(np.clip(_SHARE_OF_MEMORY * memory_of(job.device) // self.row_bytes, 1, _LARGEST_PASS))
        with borrowed_globals(), torch.no_grad():
            _, x, y = job.train.two_rows()
            with blaming(f"the model fails on {job.device}, where only its parameters and buffers follow it"):
                self._set_mode(False)
                output = forward(self._model, self._laid_out(x))
            self._loss: Loss = partial(_on_host, job.loss)
            with suppress(Exception):  # it may hold tensors of its own, such as class weights
                job.loss(output, y.to(job.device))
                self._loss = job.loss

    @property
    def loss_function(self) -> Loss:  # type: ignore[override]
        return self._loss

    def begin(self, task: Task) -> None:
        super().begin(task)
        seed_device(self.job.device, task.seed)

    def take(self, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, places = self.locate(batch)
        if (first := self.pool.first_of(rows)) < 0:
            x, y = rows.take(places)
            return self._laid_out(x), y.to(self.job.device)
        chosen = sent(places + first, self.job.device)
        return self.pool.x.index_select(0, chosen), self.pool.y.index_select(0, chosen)

    def _laid_out(self, x: Tensor) -> Tensor:
        return each(lambda values: values.to(self.job.device), x)

    def score(
        self, model: Snapshot, clients: Sequence[Rows], describe: Describe, seed: int, keep: bool = False
    ) -> Scores:
        seed_device(self.job.device, derive(seed, "test"))
        return super().score(model, clients, describe, seed, keep)

    def _scores(self, clients: Sequence[Rows], describe: Describe, keep: bool) -> Scores:
        if self.job.classifies and self.job.pools and any(map(len, clients)):
            with suppress(Exception):  # smaller passes may fit, and otherwise name the client at fault
                return self._pooled_scores(clients, keep)
        return super()._scores(clients, describe, keep)

    def _predict(self, pieces: list[Piece]) -> list[tuple[Any, Tensor]]:
        return tree_map_only(Tensor, Tensor.cpu, super()._predict(pieces))

    @torch.no_grad()
    def _pooled_scores(self, clients: Sequence[Rows], keep: bool) -> Scores:
        """Only each row's loss and whether it is right come to the host."""
        sizes, found, outputs = np.array([len(rows) for rows in clients]), [], []
        x, y, places = self._together([rows for rows in clients if len(rows)])
        for chosen in places.split(self._pass):
            _, output, target = plainly(self.job.loss, self._model(self._laid_out(x[chosen])), y[chosen])
            output, target = logits_of(output), target.to(self.job.device)
            best, guesses = output.max(1)
            columns = F.cross_entropy(output, target, reduction="none"), (guesses == target) & ~best.isnan(), target
            found.append(torch.stack([column.double() for column in columns]))
            outputs += [output.cpu()] if keep else []
        (losses, right, labels), scores = torch.cat(found, 1).cpu().numpy(), Scores.zeros(len(clients), self.job)
        owners, labels = np.arange(len(sizes)).repeat(sizes), labels.astype(np.int64)
        scores.clients[:] = np.stack([np.bincount(owners, own, len(sizes)) for own in (losses, right, None)], 1)
        scores.classes[:] = np.stack([np.bincount(labels, own, self.job.classes) for own in (right, None)], 1)
        if keep:
            pairs = zip(*(own.split(sizes.tolist()) for own in (torch.cat(outputs), torch.tensor(labels))), strict=True)
            scores.outputs[:] = [[pair] if len(pair[1]) else [] for pair in pairs]
        return scores

    def _together(self, clients: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs and targets that hold these clients' rows, and their places there."""
        sizes, firsts = np.array([len(rows) for rows in clients]), np.array([*map(self.pool.first_of, clients)])
        if firsts.min() < 0:
            x, y = (torch.cat([rows.data[at] for rows in clients]) for at in (0, 1))
            return x, y, torch.arange(len(y))
        places = np.arange(sizes.sum()) + (firsts - sizes.cumsum() + sizes).repeat(sizes)
        return self.pool.x, self.pool.y, sent(places, self.job.device)


def _on_host(loss: Loss, output: Any, target: Tensor) -> Tensor:
    return loss(tree_map_only(Tensor, Tensor.cpu, output), target.cpu()).to(target.device)
