"""Ditto: Li et al., arXiv 2012.04221."""

from pydantic import Field
from torch import Tensor

from fedweave.core.flat import Snapshot
from fedweave.core.workspace import Workspace
from fedweave.methods.local.sgd import LocalSgd

Own = tuple[Tensor, dict[str, Tensor]]
"""A personal model's weights and buffers."""


class Ditto(LocalSgd):
    """Each client also trains a personal model, which is pulled toward the global one, and is scored on that."""

    kind, vectors_per_client = "ditto", 1
    pull: float = Field(default=0.1, ge=0, description="λ: adds `λ/2 ‖v - w_global‖²` to the personal model's loss.")

    def __call__(self, work: Workspace, state: Own | None) -> Own:
        personal = work.zeros()
        weights, buffers = state or (work.save(work.start), work.save_buffers())
        super().__call__(work, None)
        with work.aside():
            work.load(weights, personal)
            work.load_buffers(buffers)
            self.train(work, personal, self.pull, work.descend)
            return work.save(personal), work.save_buffers()

    def personal(self, model: Snapshot, state: Own) -> Snapshot:
        return Snapshot(state[0], {**model.buffers, **state[1]})
