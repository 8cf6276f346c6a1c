"""Finding a device, and the conditions under which work runs on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.core.memory import memory_limit


def device_named(name: str) -> torch.device:
    """Raises a `ValueError` if this machine has none such."""
    if name == "cpu":
        return torch.device(name)
    if not (count := torch.cuda.device_count() * torch.cuda.is_available()):
        why = "PyTorch finds no GPU" if torch.backends.cuda.is_built() else "this build of PyTorch has no CUDA"
        raise ValueError(f"there is no device {name}, since {why}; use the device cpu")
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= count:
        raise ValueError(f"there is no device {name}; this machine's last is cuda:{count - 1}")
    return torch.device("cuda", index)


def memory_of(device: torch.device) -> int:
    """All of it. Chunks that followed what is free would make results depend on other programs."""
    return memory_limit() if device.type == "cpu" else torch.cuda.get_device_properties(device).total_memory


def sent(values: np.ndarray, device: torch.device) -> Tensor:
    """On the device, without waiting for what it is doing."""
    return pinned(values, device).to(device, non_blocking=True)


def pinned(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values) if device.type == "cpu" else torch.from_numpy(values).pin_memory()


def seed_device(device: torch.device, seed: int) -> None:
    """Call it inside `borrowed_device`."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def borrowed_device(device: torch.device) -> Iterator[None]:
    """Full float32 by repeatable algorithms. The caller gets its flags and its generator back as they were."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part|There is a performance drop")
        if device.type == "cpu":
            yield
            return
        cudnn: Any = torch.backends.cudnn
        flags = [(each, "fp32_precision", "ieee") for each in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]
        with (
            torch.cuda.device(device),
            torch.autocast("cuda", enabled=False),
            _set([*flags, (cudnn, "deterministic", True), (cudnn, "benchmark", False)]),
            kept_generator(device),
        ):
            yield


@contextmanager
def kept_generator(device: torch.device) -> Iterator[None]:
    state = torch.cuda.get_rng_state(device)
    try:
        yield
    finally:
        torch.cuda.set_rng_state(state, device)


@contextmanager
def _set(flags: list[tuple[Any, str, Any]]) -> Iterator[None]:
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in flags]
    try:
        for flag in flags:
            setattr(*flag)
        yield
    finally:
        for flag in before:
            setattr(*flag)
