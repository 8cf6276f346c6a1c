"""The memory that a model needs to run."""

from contextlib import suppress

import torch
from torch import Tensor

from fedweave.core.batches import Inputs, each, forward
from fedweave.core.flat import copy_model
from fedweave.core.randomness import borrowed_globals
from fedweave.engine.job import Job


def activation_bytes(job: Job) -> int:
    """What autograd keeps for each further row of a batch. Weights that it keeps count once, and so cancel out."""
    model, kept = copy_model(job.model, share_frozen=True), dict[int, int]()

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def total(x: Inputs) -> int:
        kept.clear()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            forward(model, x)
        return sum(kept.values())

    with borrowed_globals(), suppress(Exception):  # the run itself names what fails
        _, x, _ = job.train.two_rows()
        model.train()
        return max(total(each(lambda values: torch.cat([values, values]), x)) - total(x), 0) // 2
    return 0
