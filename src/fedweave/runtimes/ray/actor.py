"""A long-lived process on the cluster, with one core. It holds nothing that cannot be sent again."""

import os
import traceback
import warnings
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from fedweave.core.cores import use_cores
from fedweave.core.errors import TrainingError
from fedweave.runtimes.ray.parcels import Parcel, packed

_RESIDENT: dict[int, Any] = {}


def resident(key: int) -> Any:
    """What the run has stored under `key`."""
    return _RESIDENT[key]


class Reply(NamedTuple):
    value: Parcel | None
    problem: str = ""
    trace: str = ""


class Actor:
    def __init__(self, release: str, environment: dict[str, str], dtype: torch.dtype) -> None:
        if (own := version("fedweave")) != release:
            raise RuntimeError(f"the run has fedweave {release}, and this machine has {own}")
        os.environ.update(environment)
        torch.set_default_dtype(dtype)
        import_module("fedweave.runtimes.ray.engine")  # takes seconds, for which no work should wait
        self._for_life = ExitStack()
        self._for_life.enter_context(use_cores(1))

    def is_up(self) -> bool:
        return True

    def run(self, call: Parcel, kept: set[int], keys: list[int], *values: Parcel) -> Reply:
        """Drops the resident values but those `kept`, takes in new ones, and makes the call.

        An error is a reply like any other, so that only a lost actor makes Ray raise one.
        """
        for key in _RESIDENT.keys() - kept:
            del _RESIDENT[key]
        try:
            _RESIDENT.update({key: value.opened(shared=True) for key, value in zip(keys, values, strict=True)})
            with warnings.catch_warnings(record=True) as heard:
                value = call.opened()()
            warned = list(dict.fromkeys((str(each.message), each.category) for each in heard))
            return Reply(packed((value, warned), "a client's state"))
        except Exception as error:
            cause = "" if isinstance(error, TrainingError) else f"on a Ray actor: {type(error).__name__}: "
            return Reply(None, f"{cause}{error}", traceback.format_exc())
