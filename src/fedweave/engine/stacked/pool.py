"""Clients' rows, kept on the device."""

import torch

from fedweave.engine.job import Job
from fedweave.engine.rows import Rows, TensorRows
from fedweave.engine.stacked.device import memory_of

_SHARE_OF_MEMORY = 0.3


class Pool:
    """The populations that are tensors and that fit, end to end. Other rows are sent as they are needed."""

    def __init__(self, job: Job) -> None:
        held, room = list[TensorRows](), _SHARE_OF_MEMORY * memory_of(job.device)
        for clients in job.populations.values():
            own = [rows for rows in clients.rows.values() if type(rows) is TensorRows and len(rows)]
            if not clients.is_lazy and (size := sum(rows.x.nbytes + rows.y.nbytes for rows in own)) <= room:
                held, room = held + own, room - size
        count, like = sum(map(len, held)), held[0].data if held else (torch.empty(0),) * 2
        self.x, self.y = (each.new_empty((count, *each.shape[1:]), device=job.device) for each in like)
        self._firsts, first = dict[Rows, int](), 0
        for rows in held:
            span = slice(first, first + len(rows))
            self.x[span], self.y[span] = rows.x, rows.y
            self._firsts[rows], first = first, span.stop

    def first_of(self, rows: Rows) -> int:
        """Where these rows begin, or -1 if they are not here."""
        return self._firsts.get(rows, -1)
