"""Launching a step's hundreds of kernels as one CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import cache

import torch

from fedweave.engine.stacked.device import kept_generator


class Graphs:
    """They run one after another and keep no results of their own, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # earlier runs' graphs keep their memory until then, and a capture cannot free it
        self._device, self._memory = device, torch.cuda.graph_pool_handle()
        self._captured: dict[Hashable, Callable[[], None]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._captured

    def __getitem__(self, key: Hashable) -> Callable[[], None]:
        return self._captured[key]

    def capture(self, key: Hashable, work: Callable[[], None]) -> None:
        """`work` is run once to warm up, so its inputs must make it change nothing."""
        stream, current = _stream_of(self._device), torch.cuda.current_stream()
        stream.wait_stream(current)
        with torch.cuda.stream(stream), kept_generator(self._device):
            self._captured[key] = work if _waits_for_host(work) else self._replay_of(work)
        current.wait_stream(stream)

    def _replay_of(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as ending:
            if gc.isenabled():  # collecting an earlier run's graph would break the capture
                gc.disable()
                ending.callback(gc.enable)
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            ending.callback(graph.capture_end)
            work()
        return graph.replay


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """One for all runs, since every stream keeps workspaces and freed blocks of its own."""
    return torch.cuda.Stream(device)


def _waits_for_host(work: Callable[[], None]) -> bool:
    """Such work, as a model that makes a tensor from a list, cannot be captured."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return False
