"""The engine for a GPU, whose updates stay there."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch

from fedweave.core.messages import Delivery, Report, Task
from fedweave.engine.engine import Choice, Engine, Path, Reduce
from fedweave.engine.stacked.device import borrowed_device
from fedweave.engine.stacked.team import DeviceTeam

_SCORED_AT_ONCE = 4096  # clients


class DeviceEngine(Engine):
    """It works on the job's device, which may also be the CPU. Tasks' models must be there."""

    _team: DeviceTeam

    def _choose(self, path: Path) -> tuple[DeviceTeam, Choice]:
        with borrowed_device(self._job.device):
            team = DeviceTeam(self._job, path != "general")
        if not team.obstacle:
            return team, Choice("stacked", "the model can be batched over clients, and the result matches autograd")
        if path == "stacked":
            raise ValueError(f"this model cannot take the stacked path: {team.obstacle}")
        return team, Choice("general", team.obstacle)

    def train_chunks(self, chunks: Sequence[list[Task]], reduce: Reduce | None = None) -> Delivery:
        """`reduce` gets its rows on the host, and its sum stays there."""
        job, counts, reports = self._job, [*map(len, chunks)], list[list[Report]]()
        like = torch.empty(0, dtype=job.view.dtype, device=job.device)
        with borrowed_device(job.device):
            if job.pipeline.keeps_rows:
                matrix = like.new_empty(sum(counts), job.view.size)
                return Delivery([*chain(*map(self._team.train, chunks, matrix.split(counts), strict=True))], matrix)
            total = None
            for tasks in chunks:
                out = like.new_empty((len(tasks), job.view.size) if reduce else job.view.size)
                reports.append(self._team.train(tasks, out))
                part = torch.from_numpy(reduce(tasks, reports[-1], out.cpu().numpy())) if reduce else out
                total = part if total is None else total.add_(part)
        assert total is not None
        return Delivery([*chain(*reports)], total)

    def _cut(self, sizes: np.ndarray, scores: bool) -> tuple[np.ndarray, list[slice]]:
        most, count = _SCORED_AT_ONCE if scores else max(self._team.capacity, 1), int(np.count_nonzero(sizes))
        cuts = [slice(first, min(first + most, count)) for first in range(0, count, most)]
        return np.argsort(-sizes, kind="stable"), cuts

    def _on_cores[Item, Value](self, work: Callable[[int, Item], Value], items: Sequence[Item]) -> list[Value]:
        with borrowed_device(self._job.device):
            return [work(0, item) for item in items]
