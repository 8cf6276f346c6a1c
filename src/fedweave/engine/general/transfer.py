"""Passing objects to this process's own children. Nothing here reads what anyone else wrote."""

import io
import mmap
import pickle
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import psutil
import torch
from torch import Tensor

from fedweave.core.stored import raw_bytes

_ALIGNMENT = 64  # as torch's own, since a library's rounding may depend on it
_REGISTRY = threading.Lock()  # cloudpickle's list of modules to send whole is global


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes lambdas and local classes, and writes tensors as NumPy arrays, whose memory can be left out of band."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized and value.numel():
            return _tensor, (raw_bytes(value), value.dtype, value.shape)
        module = sys.modules.get(value.__module__) if isinstance(value, type | FunctionType) else None
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value() and not _importable(module):
            cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


@cache
def _findable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def _importable(module: ModuleType) -> bool:
    """Whether a child would get this same code by importing it. It may have been loaded by path, or edited since."""
    package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    if package == "fedweave" or not file or "site-packages" in Path(file).parts or not Path(file).exists():
        return True
    return _findable(package) and Path(file).stat().st_mtime < psutil.Process().create_time()


def _tensor(raw: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)


def dumps(value: Any, out_of_band: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    stream = io.BytesIO()
    with _REGISTRY:
        before = cloudpickle.list_registry_pickle_by_value()
        try:
            _Pickler(stream, protocol=5, buffer_callback=out_of_band).dump(value)
        finally:
            for name in cloudpickle.list_registry_pickle_by_value() - before:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])
    return stream.getvalue()


class Shared:
    """An object in a file, which every child maps instead of copying.

    This handle is small, because starting a child waits until its arguments fit into a pipe.
    """

    def __init__(self, value: Any, path: Path) -> None:
        self._path = path
        spans: list[slice] = []
        with path.open("wb") as file:

            def append(buffer: pickle.PickleBuffer) -> None:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                start = file.tell()
                spans.append(slice(start, start + file.write(buffer.raw())))

            pickled = dumps(value, append)
            self._contents_at = file.tell()
            pickle.dump((pickled, spans), file)

    def load(self) -> Any:
        with self._path.open("rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        pickled, spans = pickle.loads(memory[self._contents_at :])
        return pickle.loads(pickled, buffers=[memory[span] for span in spans])
