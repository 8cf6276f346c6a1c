"""Losses by name, and fitting a loss to what a model returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from fedweave.core.batches import PADDING, Inputs, logits_of, tensors_of
from fedweave.core.errors import unknown
from fedweave.core.measures import spelling

Loss = Callable[[Any, Tensor], Tensor]


def token_loss(output: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy at every position of a sequence, with the classes on the last axis. Targets of -100 are padding."""
    return F.cross_entropy(output.flatten(0, -2), target.flatten(), ignore_index=PADDING)


LOSSES: dict[str, Loss] = {
    "cross_entropy": F.cross_entropy,
    "tokens": token_loss,
    "mse": F.mse_loss,
    "mae": F.l1_loss,
    "huber": F.huber_loss,
}


@dataclass(frozen=True)
class Adapted:
    """A loss of plain tensors, for a model whose output has to be unwrapped or lined up with the targets first."""

    loss: Loss
    shifts: bool
    """Whether the targets are the input tokens themselves, so that a position's answer is the next one's target."""

    def lined_up(self, output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits_of(output)
        if self.shifts:
            return logits, F.pad(target[:, 1:], (0, 1), value=PADDING)
        return logits.reshape(target.shape) if _is_column_of(logits, target) else logits, target

    def __call__(self, output: Any, target: Tensor) -> Tensor:
        return self.loss(*self.lined_up(output, target))


def plainly(loss: Loss, output: Any, target: Tensor) -> tuple[Loss, Any, Tensor]:
    """The loss, output and targets with any adapting done."""
    return (loss.loss, *loss.lined_up(output, target)) if isinstance(loss, Adapted) else (loss, output, target)


def loss_of(loss: Loss | str | None) -> Loss:
    if isinstance(loss, str):
        if spelling(loss) not in LOSSES:
            raise unknown("loss", loss, LOSSES)
        return LOSSES[spelling(loss)]
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise ValueError(f"loss must be a function of (output, target), such as nn.MSELoss(), not {loss!r}")
    return F.cross_entropy if loss is None else loss


def is_plain_cross_entropy(loss: Loss) -> bool:
    if type(loss) is nn.CrossEntropyLoss:
        return loss.weight is None and loss.reduction == "mean" and not loss.label_smoothing and loss.ignore_index < 0
    return loss is F.cross_entropy


def fitted_loss(loss: Loss, x: Inputs, output: Any, y: Tensor) -> Loss:
    """A user's own function gets the model's output as it is."""
    logits = logits_of(output)
    if not (
        isinstance(logits, Tensor) and (loss is token_loss or getattr(loss, "__module__", "").startswith("torch."))
    ):
        return loss
    if is_plain_cross_entropy(loss) and y.ndim > 1 and logits.shape[:-1] == y.shape != logits[:, 0].shape:
        loss = token_loss
    shifts = loss is token_loss and any(_repeats(y, each) for each in tensors_of(x))
    return Adapted(loss, shifts) if shifts or logits is not output or _is_column_of(logits, y) else loss


def _is_column_of(output: Tensor, target: Tensor) -> bool:
    """torch would broadcast the two into a square, and every output would learn the mean."""
    return target.is_floating_point() and {output.shape[1:], target.shape[1:]} == {(), (1,)}


def _repeats(target: Tensor, tokens: Tensor) -> bool:
    """Hugging Face's causal models take labels like these, and shift them themselves."""
    asked = target != PADDING
    same = tokens.shape == target.shape and tokens.dtype == target.dtype and tokens[asked].equal(target[asked])
    return same and len(target[asked].unique()) > 2  # or it may be a mask that tags happen to match
