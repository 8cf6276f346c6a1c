"""Refusing a run that cannot fit in memory. The estimate is a floor, so that no run is refused that would fit."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fedweave.core.batches import Inputs, each, forward
from fedweave.core.cores import available_cores
from fedweave.core.flat import copy_model
from fedweave.core.memory import gigabytes, require_memory
from fedweave.core.randomness import borrowed_globals
from fedweave.engine.job import Job

_VECTORS_PER_CORE = 3


def require_room(job: Job, rounds: int, workers: int, runs_autograd: bool, keeps_outputs: bool) -> None:
    pipeline, schedule = job.pipeline, job.pipeline.schedule
    vector, clients = job.view.size * job.view.dtype.itemsize, int(np.count_nonzero(job.train.has_data))
    cohort = min(schedule.most_updates or 1, clients)
    cores, largest = min(workers, available_cores(), cohort), int(job.train.sizes.max())
    batch = min(size, largest) if isinstance(size := getattr(pipeline.local, "batch_size", 1), int) else largest
    trained = round(clients * (1 - (1 - cohort / clients) ** rounds))
    versions, tested = min(schedule.versions_in_use, rounds), int(job.test.sizes.sum()) if job.test else 0
    uses = {
        f"the {cohort:,} updates of a step; lower the cohort or buffer": pipeline.keeps_rows * cohort * vector,
        f"the states of {trained:,} clients; use fewer clients, or a method that keeps none": (
            pipeline.local.vectors_per_client * trained * vector
        ),
        f"{versions:,} versions of the model; lower the concurrency": versions * vector,
        f"the weights on {cores:,} cores; lower workers, or freeze more": _VECTORS_PER_CORE * cores * vector,
        f"a batch of {batch:,} rows; lower the batch size": batch * _activation_bytes(job) if runs_autograd else 0,
        f"the outputs for {tested:,} test rows; use no metrics": 2 * keeps_outputs * tested * job.output_bytes,
    }
    most = max(uses, key=uses.__getitem__)
    require_memory(sum(uses.values()), "this run", f". {gigabytes(uses[most])} of it is for {most}")


def _activation_bytes(job: Job) -> int:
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
