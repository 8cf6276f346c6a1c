"""Randomness as a function of the seed and of what it is for, never of global state or of order."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_GLOBAL_GENERATORS = threading.RLock()


def derive(seed: int, purpose: str, *numbers: int) -> int:
    """A 63-bit seed for one purpose, such as one client's shuffle on one dispatch."""
    text = " ".join(map(str, (seed, purpose, *numbers)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def generator(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, purpose, *numbers))


class Shuffler:
    """A generator that is cheap to restart; building a new one for each client would cost a small model 5%."""

    def __init__(self) -> None:
        self._bits = np.random.PCG64(0)
        self._state: Any = self._bits.state
        self.permutation = np.random.Generator(self._bits).permutation

    def restart(self, seed: int) -> None:
        """`seed` must come from `derive`, since it is not mixed any further."""
        self._state["state"]["state"] = seed << 64 | seed
        self._bits.state = self._state


def seed_globals(seed: int) -> None:
    """Seed what users' models and data sets draw from. Call it inside `borrowed_globals`."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def global_state() -> tuple[object, ...]:
    """A value that changes when anything draws from a global generator."""
    _, words, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(words).tobytes(), position


@contextmanager
def borrowed_globals(seed: int = 0) -> Iterator[None]:
    """Seed the global generators, and give them back as they were."""
    with _GLOBAL_GENERATORS:
        of_torch, of_python, of_numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()
        try:
            seed_globals(seed)
            yield
        finally:
            torch.set_rng_state(of_torch)
            random.setstate(of_python)
            np.random.set_state(of_numpy)
