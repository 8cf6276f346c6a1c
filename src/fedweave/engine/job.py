"""What every worker is given, checked before any training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedweave.core.flat import FlatView, copy_model
from fedweave.core.parts import Need
from fedweave.core.pipeline import Pipeline
from fedweave.core.randomness import borrowed_globals, derive, generator, global_state, seed_globals
from fedweave.engine.augmenting import Augmentation, augmented
from fedweave.engine.clients import Clients, Population, read_clients
from fedweave.engine.rehearsal import Rehearsal, blaming
from fedweave.engine.rows import TensorRows, labels_outside

Loss = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True)
class Job:
    model: nn.Module
    """The caller's own model, or what the local program made of a copy. Nothing runs or changes it."""
    view: FlatView
    pipeline: Pipeline
    train: Clients
    test: Clients | None
    loss: Loss
    classifies: bool
    """Whether the loss is plain cross-entropy on one valid label per row."""
    classes: int
    """How many there are, where each row has one class label; otherwise 0."""
    draws_from_globals: bool
    """Whether the loss or the augmentation does."""
    target_size: float
    """A typical client's largest real-valued target, which a model's weights may have to match."""
    gradient_hooks: list[list[Callable[[Tensor], Tensor | None]]]
    """For each trainable parameter. Copying and pickling both drop them."""
    augment: Augmentation | None
    pools: bool
    """Whether several clients' rows may share a batch in evaluation."""

    @property
    def scores(self) -> bool:
        """Whether the model ever runs in evaluation mode."""
        return bool(self.test or self.pipeline.held_out or self.pipeline.needs(Need.LOSSES))


def prepare_job(
    model: nn.Module,
    pipeline: Pipeline,
    train: Population,
    test: Population | None,
    loss: Loss | None,
    augment: Augmentation | None = None,
    seed: int = 0,
) -> Job:
    """Raises a `ValueError` that names the client whose data does not fit the model or the loss."""
    view, loss = FlatView(model), F.cross_entropy if loss is None else loss
    if isinstance(loss, type) or not callable(loss):
        raise ValueError(f"loss must be a function of (output, target), such as nn.MSELoss(), not {loss!r}")
    dtype, plain = input_type(model), _is_plain_cross_entropy(loss)
    with borrowed_globals(), torch.enable_grad():
        trained = read_clients(train, "train", dtype, plain)
        pipeline = replace(pipeline, schedule=pipeline.schedule.fitted(trained.has_data))
        tested = None if test is None else read_clients(test, "test", dtype, plain)
        if tested and tested.row_type != trained.row_type:
            everyone = tested.describe(tested.sizes.nonzero()[0].tolist())
            raise ValueError(f"{everyone}: rows have {tested.row_type}, but training rows have {trained.row_type}")
        (client, x, y), rehearsal = trained.two_rows(), Rehearsal(model)
        with blaming(f"the model fails on {trained.describe([client])}, with {trained.row_type}"):
            output = rehearsal.model.train()(x)
        labelled = isinstance(output, Tensor) and output.ndim == y.ndim + 1 and not y.is_floating_point()
        in_range = [labelled and _labels_in_range(each, output.detach(), loss) for each in (trained, tested) if each]
        classifies, before = plain and all(in_range) and output.ndim == 2, global_state()
        with blaming(f"the loss fails on the model's output for {trained.describe([client])}"):
            value = loss(output, y)
        if not (isinstance(value, Tensor) and value.numel() == 1):
            raise ValueError(f"the loss must return one number as a tensor, the batch's mean, not {value!r}")
        rehearsal.check(value, loss)
        if augment:
            with blaming("the augmentation fails"):
                augmented(augment, x.clone(), generator(0, "augment"))
        is_random = global_state() != before
        classes, target_size = output.shape[1] if labelled and y.ndim == 1 else 0, _target_size(trained, y)
        for clients in filter(None, (trained, tested)) if classifies else ():
            clients.classes = classes
        pools = all(each.in_memory for each in (trained, tested) if each) and rehearsal.keeps_rows_apart(x)
        hooks = [list((parameter._backward_hooks or {}).values()) for parameter in view.parameters(model)]
        facts = classifies, classes, is_random, target_size, hooks, augment, pools
        return _with_own_model(Job(model, view, pipeline, trained, tested, loss, *facts), x, y, seed)


def input_type(model: nn.Module) -> torch.dtype:
    """What float inputs are cast to."""
    return next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())


def _with_own_model(job: Job, x: Tensor, y: Tensor, seed: int) -> Job:
    """Let the local program fit itself to the model, and change the model."""
    local = job.pipeline.local
    if local.defines("fitted"):
        local = local.fitted(copy_model(job.model), x.clone(), y)
        job = replace(job, pipeline=replace(job.pipeline, local=local))
    if not local.defines("prepare"):
        return job
    seed_globals(derive(seed, "prepared model"))
    copied = copy_model(job.model)
    hooks = dict(zip(job.view.parameters(copied), job.gradient_hooks, strict=True))
    view = FlatView(model := local.prepare(copied, x.clone()))
    own_hooks = [hooks.get(each, []) for each in view.parameters(model)]
    pools = job.pools and Rehearsal(model).keeps_rows_apart(x)
    return replace(job, model=model, view=view, gradient_hooks=own_hooks, pools=pools)


def _target_size(clients: Clients, sample: Tensor) -> float:
    if not sample.is_floating_point():
        return 0.0
    stored = [rows.y for rows in clients.rows.values() if isinstance(rows, TensorRows) and len(rows)] or [sample]
    return float(torch.stack([y.nan_to_num(0, 0, 0).abs().max() for y in stored]).median())


def _is_plain_cross_entropy(loss: Loss) -> bool:
    if type(loss) is nn.CrossEntropyLoss:
        return loss.weight is None and loss.reduction == "mean" and not loss.label_smoothing and loss.ignore_index < 0
    return loss is F.cross_entropy


def _labels_in_range(clients: Clients, output: Tensor, loss: Loss) -> bool:
    """Whether every label is one of the model's classes. Others are refused, unless the loss itself takes them."""
    classes, in_range = output.shape[1], True
    for index, rows in clients.rows.items():
        if not (isinstance(rows, TensorRows) and len(rows)):
            continue
        labels = rows.y.numpy()
        if labels.min() >= 0 and labels.max() < classes:
            continue
        in_range = False
        try:
            for part in rows.y.split(64):
                loss(output[:1].repeat_interleave(len(part), 0), part)
        except (IndexError, RuntimeError) as error:
            raise ValueError(f"{clients.describe([index])}: {labels_outside(labels, classes)}") from error
    return in_range
