"""State as bytes, with nothing pickled: a safetensors file whose structure is JSON."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

_STRUCTURE, _CHECKSUM = "structure", "checksums"
_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "counter": Counter}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_RECORDS: dict[str, Any] = {}


class NotStorable(ValueError):
    """A state holds something that only pickle could store."""


def storable[Record: type](record: Record) -> Record:
    """Lets a dataclass or named tuple be part of a state. Its name and fields become part of the stored format."""
    if not (is_dataclass(record) or hasattr(record, "_fields")):
        raise ValueError(f"only a dataclass or a named tuple can be made storable, not {record!r}")
    _RECORDS[_stored_name(record)] = record
    return record


def _stored_name(record: type) -> str:
    return record.__name__.lstrip("_") if record.__module__.startswith("fedweave.") else f"own {record.__qualname__}"


def dump_state(state: Any) -> bytes:
    """`state` may nest dicts, lists, tuples, sets and `storable` records of tensors, arrays, numbers and text."""
    return safetensors.numpy.save(_Encoder().arrays_of(state))


def write_state(state: Any, path: Path) -> None:
    """`dump_state` into a file, without a copy in memory."""
    try:
        safetensors.numpy.save_file(_Encoder().arrays_of(state), path)
    except SafetensorError as error:
        raise OSError(None, str(error)) from error


def load_state(content: bytes) -> Any:
    """The state that `dump_state` was given."""
    return _decoded(lambda: safetensors.numpy.load(content).__getitem__)


def read_state(path: Path, device: torch.device | None = None) -> Any:
    """Tensors that were on a GPU go to `device`, if there is one."""
    return _decoded(lambda: safe_open(path, "np").get_tensor, device)


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """A view where possible. NumPy has no bfloat16."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


class _Encoder:
    """What several places share, such as the model of many tasks, is stored once, and is shared again when read."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self._numbers: dict[int, int] = {}
        self._alive: list[Any] = []  # so that no id is used twice

    def arrays_of(self, state: Any) -> dict[str, np.ndarray]:
        structure = json.dumps(self._encode(state)).encode()
        arrays = self._arrays | {_STRUCTURE: np.frombuffer(structure, np.uint8)}
        return arrays | {_CHECKSUM: np.array(list(map(_checksum, arrays.values())), np.uint64)}

    def _encode(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)]]
        encoded = self._new(value)
        self._numbers[id(value)] = len(self._alive)
        self._alive.append(value)
        return encoded

    def _new(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, Tensor):
            kind_name = "tensor" if value.is_cpu else "device tensor"
            return [kind_name, self._keep(raw_bytes(value)), str(value.dtype), list(value.shape)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return ["array" if isinstance(value, np.ndarray) else "scalar", self._keep(np.require(value, None, "C"))]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [self._encode(item) for item in value]]
        if kind in _MAPPINGS.values():
            return [kind.__name__.lower(), [[self._encode(key), self._encode(item)] for key, item in value.items()]]
        if _stored_name(kind) in _RECORDS:
            names = [each.name for each in fields(value)] if is_dataclass(value) else value._fields
            return ["record", _stored_name(kind), {name: self._encode(getattr(value, name)) for name in names}]
        raise NotStorable(
            f"a state cannot hold a {kind.__name__}; use dicts, lists and tuples of tensors, or mark a dataclass with "
            "@fw.storable"
        )

    def _keep(self, array: np.ndarray) -> str:
        self._arrays[key := str(len(self._arrays))] = array
        return key


def _decoded(open_arrays: Callable[[], Callable[[str], np.ndarray]], device: torch.device | None = None) -> Any:
    made: list[Any] = []

    def array(key: str) -> np.ndarray:
        if _checksum(values := stored(key)) != checksums[-1 if key == _STRUCTURE else int(key)]:
            raise ValueError("its content has changed")
        return values

    def decode(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if value[0] == "same":
            return made[value[1]]
        made.append(new := build(value))
        return new

    def build(value: list[Any]) -> Any:
        match value:
            case ["tensor", key, dtype, shape]:  # in torch's own memory, since rounding may depend on alignment
                tensor = torch.empty(shape, dtype=_DTYPES[dtype])
                raw_bytes(tensor)[:] = array(key).reshape(tensor.nbytes)  # one byte must not fill any shape
                return tensor
            case ["device tensor", *rest]:
                return build(["tensor", *rest]).to(device or "cpu")
            case ["array", key]:
                return np.array(array(key))
            case ["scalar", key]:
                return array(key)[()]
            case ["range", *limits]:
                return range(*limits)
            case ["record", name, values]:
                return _record(_RECORDS[name], {key: decode(item) for key, item in values.items()})
            case [kind, items] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({decode(key): decode(item) for key, item in items})
        return _COLLECTIONS[value[0]](map(decode, value[1]))

    try:
        checksums = (stored := open_arrays())(_CHECKSUM)
        return decode(json.loads(array(_STRUCTURE).tobytes()))
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise ValueError(f"this is not a whole state from dump_state: {error!r}") from error


def _checksum(array: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(array.reshape(-1).view(np.uint8).data)


def _record(kind: Any, values: Mapping[str, Any]) -> Any:
    if not is_dataclass(kind):
        return kind(**values)
    record = object.__new__(kind)  # type: ignore[arg-type]  # its __post_init__ has already had its say
    for each in fields(kind):
        object.__setattr__(record, each.name, values[each.name])
    return record
