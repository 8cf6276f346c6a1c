"""What every worker is given, checked before any training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedweave.core.batches import PADDING, Inputs, each, logits_of
from fedweave.core.errors import blaming
from fedweave.core.flat import HOST, FlatView, copy_model
from fedweave.core.parts import Need
from fedweave.core.pipeline import Pipeline
from fedweave.core.randomness import borrowed_globals, derive, generator, global_state, seed_globals
from fedweave.engine.augmenting import Augmentation, augmented
from fedweave.engine.clients import Clients, Population, read_clients
from fedweave.engine.losses import Loss, fitted_loss, is_plain_cross_entropy, loss_of, plainly, token_loss
from fedweave.engine.rehearsal import Rehearsal
from fedweave.engine.rows import TensorRows, labels_outside


@dataclass(frozen=True)
class Job:
    model: nn.Module
    """The caller's own model, or what the local program made of a copy. Nothing runs or changes it."""
    view: FlatView
    pipeline: Pipeline
    populations: dict[str, Clients]
    """By purpose: `train`, and perhaps `test` and `validation`."""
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
    sample: tuple[Any, Tensor]
    """The output for two rows, as metrics get it, and their targets."""
    freezes_buffers: bool = False
    """Whether training leaves the buffers be, and BatchNorm uses its running statistics."""
    device: torch.device = HOST
    """Where clients train, and where the server's tensors are. `model` and the rows are always on the host."""

    @property
    def train(self) -> Clients:
        return self.populations["train"]

    @property
    def test(self) -> Clients | None:
        return self.populations.get("test")

    @property
    def scores(self) -> bool:
        """Whether the model ever runs in evaluation mode."""
        return bool(len(self.populations) > 1 or self.pipeline.held_out or self.pipeline.needs(Need.LOSSES))

    @property
    def output_bytes(self) -> int:
        """Of one row."""
        return self.sample[0].nbytes // 2 if isinstance(self.sample[0], Tensor) else 0


def prepare_job(
    model: nn.Module,
    pipeline: Pipeline,
    train: Population,
    test: Population | None,
    loss: Loss | str | None,
    augment: Augmentation | None = None,
    seed: int = 0,
    validation: Population | None = None,
) -> Job:
    """Raises a `ValueError` that names the client whose data does not fit the model or the loss."""
    view, loss = FlatView(model), loss_of(loss)
    plain, given = is_plain_cross_entropy(loss), {"train": train, "test": test, "validation": validation}
    with borrowed_globals(), torch.enable_grad():
        populations = _read_populations(given, input_type(model), plain)
        trained = populations["train"]
        pipeline = replace(pipeline, schedule=pipeline.schedule.fitted(trained.has_data))
        (client, x, y), rehearsal = trained.two_rows(), Rehearsal(model)
        if isinstance(x, dict):
            _refuse_dictionaries(pipeline, augment)
        unpassed = ", which only the loss gets" * isinstance(x, dict)  # T5 and the like want decoder_input_ids then
        with blaming(f"the model fails on {trained.describe([client])}, with {trained.row_type}{unpassed}"):
            output = rehearsal.run(each(Tensor.clone, x))
        loss = fitted_loss(loss, output, y, trained.some_rows())
        inner, logits, target = plainly(loss, output, y)
        labelled = isinstance(logits, Tensor) and logits.ndim == y.ndim + 1 and not y.is_floating_point()
        in_range = [labelled and _labels_in_range(own, logits.detach(), inner) for own in populations.values()]
        classifies, before = plain and all(in_range) and logits.ndim == 2, global_state()
        shown = logits_of(logits)
        sample = shown.detach().clone() if isinstance(shown, Tensor) else None, target.clone()
        with blaming(f"the loss fails on the model's output for {trained.describe([client])}"):
            value = loss(output, y)
        if not (isinstance(value, Tensor) and value.numel() == 1):
            raise ValueError(f"the loss must return one number as a tensor, the batch's mean, not {value!r}")
        rehearsal.check(value, loss)
        if augment:
            with blaming("the augmentation fails"):
                augmented(augment, x.clone(), generator(0, "augment"))
        is_random = global_state() != before
        one_label = isinstance(shown, Tensor) and shown.ndim == 2 and y.ndim == 1 and not y.is_floating_point()
        classes, target_size = shown.shape[1] if one_label else 0, _target_size(trained, y)
        for clients in populations.values() if classifies else ():
            clients.classes = classes
        pools = all(own.in_memory for own in populations.values()) and rehearsal.keeps_rows_apart(x)
        hooks = [list((parameter._backward_hooks or {}).values()) for parameter in view.parameters(model)]
        if pipeline.is_differential:  # nothing of one client's rows may shape the model, or another client's turn
            target_size = 0.0
            if not pipeline.local.protects_records:  # DP-SGD only checks the model with them
                x, y = each(torch.zeros_like, x), torch.zeros_like(y)
        facts = classifies, classes, is_random, target_size, hooks, augment, pools, sample, pipeline.is_differential
        return _with_own_model(Job(model, view, pipeline, populations, loss, *facts), x, y, seed)


def input_type(model: nn.Module) -> torch.dtype:
    """What float inputs are cast to."""
    return next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())


def _read_populations(given: dict[str, Population | None], dtype: torch.dtype, plain: bool) -> dict[str, Clients]:
    populations = {
        purpose: read_clients(population, purpose, dtype, plain)  # type: ignore[arg-type]
        for purpose, population in given.items()
        if population is not None or purpose == "train"
    }
    for clients in populations.values():
        if clients.row_type != (trained := populations["train"].row_type):
            everyone = clients.describe(clients.sizes.nonzero()[0].tolist())
            raise ValueError(f"{everyone}: rows have {clients.row_type}, but training rows have {trained}")
    return populations


def _refuse_dictionaries(pipeline: Pipeline, augment: Augmentation | None) -> None:
    for part, needs_tensors in (
        (pipeline.local.title, pipeline.local.defines("prepare") or pipeline.local.defines("answer")),
        ("gradient inversion", pipeline.needs(Need.REPLAY)),
        ("augmentation", augment),
    ):
        if needs_tensors:
            raise ValueError(f"{part} needs a batch's inputs as one tensor, and these are a dictionary")


def _with_own_model(job: Job, x: Inputs, y: Tensor, seed: int) -> Job:
    """Let the local program fit itself to the model, and change the model."""
    local = job.pipeline.local
    if local.defines("fitted"):
        local = local.fitted(copy_model(job.model), each(Tensor.clone, x), y)
        job = replace(job, pipeline=replace(job.pipeline, local=local))
    if not local.defines("prepare"):
        return job
    seed_globals(derive(seed, "prepared model"))
    copied = copy_model(job.model)
    hooks = dict(zip(job.view.parameters(copied), job.gradient_hooks, strict=True))
    view = FlatView(model := local.prepare(copied, x.clone()))
    own_hooks = [hooks.get(parameter, []) for parameter in view.parameters(model)]
    pools = job.pools and Rehearsal(model).keeps_rows_apart(x)
    return replace(job, model=model, view=view, gradient_hooks=own_hooks, pools=pools)


def _target_size(clients: Clients, sample: Tensor) -> float:
    if not sample.is_floating_point():
        return 0.0
    stored = [rows.y for rows in clients.rows.values() if isinstance(rows, TensorRows) and len(rows)] or [sample]
    return float(torch.stack([y.nan_to_num(0, 0, 0).abs().max() for y in stored]).median())


def _labels_in_range(clients: Clients, output: Tensor, loss: Loss) -> bool:
    """Whether every label is one of the model's classes. Others are refused, unless the loss itself takes them."""
    classes, in_range = output.shape[-1 if loss is token_loss else 1], True
    for index, rows in clients.rows.items():
        if not (isinstance(rows, TensorRows) and len(rows)):
            continue
        labels = rows.y.numpy()
        if labels.min() >= 0 and labels.max() < classes:
            continue
        in_range = False
        if not _takes(loss, output, rows.y, classes):
            raise ValueError(f"{clients.describe([index])}: {labels_outside(labels, classes)}")
    return in_range


def _takes(loss: Loss, output: Tensor, labels: Tensor, classes: int) -> bool:
    if loss is token_loss:  # whose outputs are too large to try
        return bool(((labels == PADDING) | ((labels >= 0) & (labels < classes))).all())
    try:
        for part in labels.split(64):
            loss(output[:1].repeat_interleave(len(part), 0), part)
    except IndexError, RuntimeError:
        return False
    return True
