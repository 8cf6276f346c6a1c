"""Values on their way between a run and its own actors."""

import pickle
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from fedweave.core.errors import TrainingError
from fedweave.engine.general.transfer import ALIGNMENT, dumps

_LEAST_SHARED = 2048  # bytes


class Parcel(NamedTuple):
    """Ray would copy a tensor on every read. It keeps NumPy arrays once for each machine, in shared memory."""

    pickled: bytes
    buffers: list[np.ndarray]

    def opened(self, shared: bool = False) -> Any:
        """What is `shared` stays in Ray's memory, and nothing may write to it."""
        buffers = [each if shared and _can_stay(each) else _copied(each) for each in self.buffers]
        if not shared:
            return pickle.loads(self.pickled, buffers=buffers)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return pickle.loads(self.pickled, buffers=buffers)


def packed(value: Any, what: str) -> Parcel:
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = dumps(value, buffers.append, travels=True)
    except Exception as error:  # whatever a user's objects raise
        raise TrainingError(f"{what} cannot be sent through Ray: {type(error).__name__}: {error}") from error
    return Parcel(pickled, [np.frombuffer(each.raw(), np.uint8) for each in buffers])


def _can_stay(buffer: np.ndarray) -> bool:
    return len(buffer) >= _LEAST_SHARED and buffer.ctypes.data % ALIGNMENT == 0


def _copied(buffer: np.ndarray) -> np.ndarray:
    """Into memory that is aligned as torch's is."""
    own = torch.empty(len(buffer), dtype=torch.uint8).numpy()
    own[:] = buffer
    return own
