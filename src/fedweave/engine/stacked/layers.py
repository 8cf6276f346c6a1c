"""The layers that `vmap` would get wrong on a padded batch, or would run slowly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedweave.engine.stacked.convolution import convolve


class StackedLayers(TorchFunctionMode):
    """For use inside `vmap`. `real` marks the rows of a client's batch that are not padding."""

    def __init__(self, real: Tensor) -> None:
        super().__init__()
        self._real = real

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and len(args) == 7 and args[0].ndim == 4:
            x, weight, bias, *settings = args
            return _ByClient.apply(lambda *tensors: convolve(*tensors, *settings), x, weight, bias)
        if func is F.group_norm and kwargs["weight"] is not None:
            (x, groups), weight, bias = args, kwargs["weight"], kwargs["bias"]
            return _ByClient.apply(lambda *tensors: _group_norm(*tensors, groups, kwargs["eps"]), x, weight, bias)  # type: ignore[call-arg]
        if func is F.batch_norm and kwargs["training"]:
            return _batch_norm(self._real, *args, **kwargs)
        if func is F.embedding and kwargs["padding_idx"] is not None:  # vmap keeps only the first client's row still
            out, is_padding = func(*args, **kwargs), args[0] == kwargs["padding_idx"] % len(args[1])
            return out.detach().where(is_padding[..., None], out)
        return func(*args, **kwargs)


class _ByClient(torch.autograd.Function):
    """Shows a layer all clients at once: as its input's second axis, and as its parameters' first.

    Clients and channels are then neighbours, so that a grouped operation needs no copy.
    """

    @staticmethod
    def forward(layer: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return layer(x[:, None], weight[None], None if bias is None else bias[None])[:, 0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Autograd follows what `vmap` does, and `forward` only ever sees constants."""

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], layer: Callable[..., Tensor], *tensors: Any) -> tuple[Tensor, int]:
        x, weight, bias = (_clients_first(*pair, info.batch_size) for pair in zip(tensors, axes[1:], strict=True))
        return layer(x.transpose(0, 1), weight, bias), 1


def _clients_first(values: Any, axis: int | None, clients: int) -> Any:
    if values is None:
        return None
    return values.expand(clients, *values.shape) if axis is None else values.movedim(axis, 0)


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, eps: float) -> Tensor:
    biases = None if bias is None else bias.flatten()
    return F.group_norm(x.flatten(1, 2), groups * len(weight), weight.flatten(), biases, eps).view(x.shape)


def _batch_norm(real: Tensor, x: Tensor, *running: Tensor | None, **settings: Any) -> Tensor:
    """Over the real rows. As on the general path, a single value takes the running statistics and leaves them be."""
    if len(x) != len(real):
        raise ValueError("a BatchNorm's first axis is not the batch")
    axes, per_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    count = real.sum().to(x.dtype) * x.shape[2:].numel()
    shares, varies = (real / count.clamp(min=1)).view(-1, *[1] * (x.ndim - 1)), count > 1
    mean = (x * shares).sum(axes)
    variance = ((x - mean.view(per_channel)).square() * shares).sum(axes)
    old_mean, old_variance = running
    used_mean = mean.where(varies, 0.0 if old_mean is None else old_mean.clone())
    used_variance = variance.where(varies, 1.0 if old_variance is None else old_variance.clone())
    for old, new in ((old_mean, mean), (old_variance, variance * count / (count - 1).clamp(min=1))):
        if old is not None:
            old.copy_((old + settings["momentum"] * (new.detach() - old)).where(varies, old))
    factor = (used_variance + settings["eps"]).rsqrt() * (1 if settings["weight"] is None else settings["weight"])
    out = (x - used_mean.view(per_channel)) * factor.view(per_channel)
    return out if settings["bias"] is None else out + settings["bias"].view(per_channel)
