"""Handing large dense layers to oneDNN, where torch's default, MKL, is slower.

On AMD's processors MKL uses no AVX-512, and it also slows on a matrix as large as a language model's last. oneDNN wins
only with weights as `Linear` stores them. The choice follows sizes and never timings, so that a run repeats.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LEAST_ROWS = 32


def fast_products(model: nn.Module) -> Callable[[], AbstractContextManager[Any]]:
    """A context for running the model. It slows every call a little, so a model that cannot gain gets none."""
    return _Handover if any(map(_is_large, model.parameters())) else nullcontext


@cache
def _least_weights() -> float:
    if not (torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")):
        return math.inf
    return 1 << 18 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1 << 24


def _is_large(weight: Tensor) -> bool:
    return _is_plain(weight) and weight.ndim == 2 and weight.numel() >= _least_weights()


def _is_plain(values: Tensor) -> bool:
    is_dense = type(values) in (Tensor, nn.Parameter) and values.layout == torch.strided and not values.is_nested
    return is_dense and values.is_cpu and values.dtype == torch.float32


def _is_transformed() -> bool:
    """By autocast, by `torch.func`, or by checkpointing, which runs the layer again outside this mode."""
    is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return is_checkpointed or torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active()


class _Handover(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (F.linear, torch.addmm) and len(args) == 3 and not kwargs:
            x, weight, bias = args if func is F.linear else (args[1], args[2].t(), args[0])
            fits = _is_large(weight) and _is_plain(x) and (bias is None or bias.shape == weight.shape[:1])
            if fits and not _is_transformed():
                return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))
        return func(*args, **kwargs or {})


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        if weight.is_contiguous() and len(x) >= _LEAST_ROWS:
            return torch.ops.mkldnn._linear_pointwise(
                x, weight, bias if bias is None else bias.contiguous(), "none", [], ""
            )
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _Linear.apply(slope, weight.T, None) if of_x else None,
            slope.T @ x if of_weight else None,
            slope.sum(0) if of_bias else None,
        )
