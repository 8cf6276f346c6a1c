"""Many clients' convolutions at once. Images are rows by clients by channels by height by width."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_CHANNELS = 128  # with more, one client's convolution fills the device, and cuDNN does well
_MOST_VALUES = 1 << 28  # the kernels' offsets have 32 bits
_WIDEST_FILTER = 15  # its lines and columns have a bit each
_PART_PIXELS = 256
_MOST_PARTS = 128
_FUSED = {"enable_fp_fusion": True}  # Triton warns unless it is told


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv2d`, where `weight` and `bias` have the clients as their first axis."""
    steps, margins, clients = _square(stride), _square(padding), len(weight)
    if _suits_kernels(x, weight) and steps and margins is not None and _square(dilation) == groups == 1:
        out = _Convolution.apply(x, weight, steps, margins)
        return out if bias is None else out + bias[..., None, None]
    filters, biases = weight.flatten(0, 1), None if bias is None else bias.flatten()
    out = F.conv2d(x.flatten(1, 2), filters, biases, stride, padding, dilation, groups * clients)
    return out.unflatten(1, (clients, -1))


def _square(setting: Any) -> int | None:
    """The one number that holds for both axes, if there is one."""
    values = set(setting) if isinstance(setting, tuple | list) else {setting}
    return value if len(values) == 1 and isinstance(value := values.pop(), int) else None


def _suits_kernels(x: Tensor, weight: Tensor) -> bool:
    _, outputs, channels, height, width = weight.shape
    is_small = max(outputs, channels) <= _MOST_CHANNELS and x[:, :, 0].numel() * max(outputs, channels) < _MOST_VALUES
    is_square = height == width <= _WIDEST_FILTER
    return x.is_cuda and x.dtype == weight.dtype == torch.float32 and is_square and is_small and _kernels_run()


@cache
def _kernels_run() -> bool:
    """Triton comes with PyTorch only on Linux, and needs a C compiler."""
    try:
        ones = torch.ones(1, 1, 1, 1, 1, device="cuda")
        _product(ones, ones, (1, 1, 1), 1, 0, False)
    except Exception:
        return False
    return True


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        x, weight = x if x[0, 0].is_contiguous() else x.contiguous(), _contiguous_by_client(weight)
        ctx.save_for_backward(x, weight)
        ctx.settings = stride, padding
        sides = ((side + 2 * padding - weight.shape[-1]) // stride + 1 for side in x.shape[3:])
        return _product(x, weight, (weight.shape[1], *sides), stride, padding, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        (x, weight), (stride, padding), gradient = ctx.saved_tensors, ctx.settings, gradient.contiguous()
        of_x = _product(gradient, weight, x.shape[2:], stride, padding, True) if ctx.needs_input_grad[0] else None
        return of_x, _filter_gradient(x, gradient, weight.shape, stride, padding), None, None


def _contiguous_by_client(weight: Tensor) -> Tensor:
    return weight if weight[0].is_contiguous() else weight.contiguous()


def _block(channels: int) -> int:
    return min(max(1 << (channels - 1).bit_length(), 16), 64)


def _product(x: Tensor, weight: Tensor, shape: tuple[int, ...], stride: int, padding: int, backward: bool) -> Tensor:
    from fedweave.engine.stacked.convolution_kernels import convolve as kernel

    (rows, clients), outputs, pixels = x.shape[:2], _block(shape[0]), 128
    out = x.new_empty(rows, clients, *shape)
    grid = math.ceil(rows * shape[1] * shape[2] / pixels), math.ceil(shape[0] / outputs), clients
    form = *x.shape[2:], *shape, weight.shape[-1], stride, padding, backward
    kernel[grid](
        x, weight, out, rows, *x.stride()[:2], weight.stride(0), *form, pixels, outputs, 16, num_stages=2, **_FUSED
    )
    return out


def _filter_gradient(x: Tensor, gradient: Tensor, shape: torch.Size, stride: int, padding: int) -> Tensor:
    from fedweave.engine.stacked.convolution_kernels import filter_gradient as kernel

    (rows, clients, channels), outputs, pixels, terms = gradient.shape[:3], _block(shape[1]), 16, 64
    blocks = math.ceil(gradient[:, 0, 0].numel() / pixels)
    span = max(_PART_PIXELS // pixels, math.ceil(blocks / _MOST_PARTS))
    parts = x.new_empty(clients, math.ceil(blocks / span), *shape[1:])
    grid = math.ceil(shape[2:].numel() / terms) * math.ceil(channels / outputs), parts.shape[1], clients
    form = *x.shape[2:], *gradient.shape[2:], shape[-1], stride, padding
    kernel[grid](x, gradient, parts, rows, *x.stride()[:2], span, *form, pixels, outputs, terms, num_warps=2, **_FUSED)
    return parts.sum(1)
