"""Passing objects to this process's own children. Nothing here reads what anyone else wrote."""

import io
import mmap
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64  # as torch's own, since a library's rounding may depend on it


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes lambdas and local classes, and writes tensors as NumPy arrays, whose memory can be left out of band."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized and value.numel():
            flat = value.detach().reshape(-1).clone() if not value.is_contiguous() else value.detach().reshape(-1)
            return _tensor, (flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy(), value.dtype, value.shape)
        return super().reducer_override(value)


def _tensor(raw: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)


def dumps(value: Any, out_of_band: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=out_of_band).dump(value)
    return stream.getvalue()


class Shared:
    """An object whose arrays lie in one file, which every child maps instead of copying."""

    def __init__(self, value: Any, path: Path) -> None:
        self._path = path
        self._spans: list[slice] = []
        with path.open("wb") as file:

            def append(buffer: pickle.PickleBuffer) -> None:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                start = file.tell()
                self._spans.append(slice(start, start + file.write(buffer.raw())))

            self._pickled = dumps(value, append)

    def load(self) -> Any:
        with self._path.open("rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return pickle.loads(self._pickled, buffers=[memory[span] for span in self._spans])
