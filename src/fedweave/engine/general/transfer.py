"""Passing objects to this process's own children and actors. Nothing here reads what anyone else wrote."""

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

ALIGNMENT = 64  # as torch's own, since a library's rounding may depend on it
_SURROUNDINGS = "__pydantic_parent_namespace__"  # all the variables of the function that defined a part
_REGISTRY = threading.Lock()  # cloudpickle's list of modules to send whole is global


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes lambdas and local classes, and writes tensors as NumPy arrays, whose memory can be left out of band."""

    travels = False

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized and value.numel():
            return _tensor, (raw_bytes(value), value.dtype, value.shape)
        module = sys.modules.get(value.__module__) if isinstance(value, type | FunctionType) else None
        module = value if self.travels and isinstance(value, ModuleType) else module
        is_new = module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        if module and is_new and not (_installed if self.travels else _importable)(module):
            cloudpickle.register_pickle_by_value(module)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and vars(value).get(_SURROUNDINGS):
            reduced[2][0][_SURROUNDINGS] = None  # among the attributes that cloudpickle will give the class
        return reduced


@cache
def _findable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def _importable(module: ModuleType) -> bool:
    """Whether a child would get this same code by importing it. It may have been loaded by path, or edited since."""
    package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    if package == "fedweave" or not file or "site-packages" in Path(file).parts or not Path(file).exists():
        return True
    return _findable(package) and Path(file).stat().st_mtime < psutil.Process().create_time()


def _installed(module: ModuleType) -> bool:
    """Whether another machine with the same packages has it, unlike the user's own files."""
    package, file = module.__name__.partition(".")[0], Path(getattr(module, "__file__", None) or "")
    if package == "fedweave" or package in sys.stdlib_module_names or file.suffix != ".py" or not file.exists():
        return True
    return bool({"site-packages", "dist-packages"} & set(file.parts))


def _tensor(raw: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)


def dumps(value: Any, out_of_band: Callable[[pickle.PickleBuffer], None] | None = None, travels: bool = False) -> bytes:
    """What `travels` to another machine takes the user's own code along."""
    pickler = _Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=out_of_band)
    pickler.travels = travels
    with _REGISTRY:
        before = cloudpickle.list_registry_pickle_by_value()
        try:
            pickler.dump(value)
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
                file.write(bytes(-file.tell() % ALIGNMENT))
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
