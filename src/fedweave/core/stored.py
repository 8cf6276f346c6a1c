"""A part's state as bytes, with nothing pickled: a safetensors file whose structure is JSON."""

import json
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

_STRUCTURE = "structure"
_SEQUENCES = {"list": list, "tuple": tuple}


def dump_state(state: Any) -> bytes:
    """`state` may nest dicts, lists and tuples of tensors, arrays, numbers, text and `None`."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            copied = value.detach().clone() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
            tensors[key := str(len(tensors))] = copied.contiguous()
            return ["tensor" if isinstance(value, Tensor) else "array", key]
        if type(value) is dict:
            return ["dict", [encode(item) for item in value.items()]]
        if type(value) in _SEQUENCES.values():
            return [type(value).__name__, [encode(item) for item in value]]
        if value is None or isinstance(value, int | float | str | np.number | np.bool_):
            return value.item() if isinstance(value, np.generic) else value
        raise ValueError(f"a state cannot hold a {type(value).__name__}; use dicts, lists and tuples of tensors")

    structure = bytearray(json.dumps(encode(state)).encode())
    return safetensors.torch.save(tensors | {_STRUCTURE: torch.frombuffer(structure, dtype=torch.uint8)})


def load_state(content: bytes) -> Any:
    """The state that `dump_state` was given."""

    def decode(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, held = value
        if kind in ("tensor", "array"):
            return tensors[held] if kind == "tensor" else tensors[held].numpy()
        return (dict if kind == "dict" else _SEQUENCES[kind])(map(decode, held))

    try:
        tensors = safetensors.torch.load(content)
        return decode(json.loads(tensors[_STRUCTURE].numpy().tobytes()))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"this is not a whole state from dump_state: {error!r}") from error
