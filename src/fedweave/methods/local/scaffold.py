"""SCAFFOLD: Karimireddy et al., arXiv 1910.06378, with its second option for the control variates."""

import torch
from pydantic import Field
from torch import Tensor

from fedweave.core.local import Shared, Upload
from fedweave.core.messages import Task
from fedweave.core.schedule import Schedule
from fedweave.core.workspace import Batch, Vector, Workspace
from fedweave.methods.local.sgd import LocalSgd


class Scaffold(LocalSgd):
    """Every gradient is corrected by how the population's usual gradient differs from the client's.

    A client's state is its usual gradient, and the server's is their mean over the population.
    """

    kind, vectors_per_client = "scaffold", 1
    # At the usual 0.05, the stale gradients of skewed clients that take part only now and then make LeNet diverge.
    lr: float = Field(default=0.01, gt=0, description="The local learning rate.")

    def check(self, schedule: Schedule, upload: Upload | None) -> None:
        if upload:
            raise ValueError(
                f"scaffold uploads a control variate that gives the whole update away, so the upload {upload.title} "
                "would hide nothing; use the local program sgd"
            )

    def __call__(self, work: Workspace, state: Tensor | None) -> Tensor:
        correction, change = work.zeros(), work.zeros()
        if work.brief is not None:
            work.load(work.brief if state is None else work.brief - state, correction)

        def descend(weights: Vector, batch: Batch, lr: float, into: Vector) -> None:
            work.descend(weights, batch, lr, into)
            work.blend(into, 1.0, into, -lr, correction)

        work.effective_steps = self.train(work, work.weights, self.proximal, descend)
        work.blend(change, 1.0, work.start, -1.0, work.weights)
        work.blend(change, 1 / (work.effective_steps * self.rate_at(work.version)), change, -1.0, correction)
        usual = work.save(change)
        work.extra = usual if state is None else usual - state
        return usual

    def gather(self, shared: Shared, state: Tensor | None) -> Tensor:
        mean = torch.zeros_like(next(iter(shared.values.values()))) if state is None else state.clone()
        for change in shared.values.values():
            mean.add_(change, alpha=1 / shared.population)
        return mean

    def brief(self, task: Task, state: Tensor | None) -> Tensor | None:
        return state
