"""Kernels take bare addresses. Here each block of memory borders on a page that ends the process if touched."""

import ctypes
import mmap
import sys
import weakref

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import fedweave as fw
from architectures import models
from fedweave.engine.compiled import assembly, builder, tape
from fedweave.engine.compiled.worker import CompiledWorker
from fedweave.engine.kernels import vectors
from fedweave.engine.recycler import Recycler
from support import Forward, clients

PAGE = mmap.PAGESIZE
WINOGRAD = nn.Conv2d(2, 33, 1), nn.Conv2d(33, 35, 3, padding=1), nn.BatchNorm2d(35)


def recurring(model, x):
    return model.head(model.inner(x)[0][:, -1])


def attending(model, x):
    return model.head(model.inner(x.transpose(0, 1))[-1])


def guarded(values, at_the_end):
    pages = -(-values.nbytes // PAGE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * PAGE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * PAGE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(PAGE), 0) == 0
    start = (pages + 1) * PAGE - values.nbytes if at_the_end else PAGE
    block = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    block[...] = values
    return block


def guard_everything(patch, at_the_end):
    """Every buffer gets a block of its own, instead of a part of the arena."""
    constant, scratch = assembly.constant, {}

    def floats(size):
        return guarded(np.zeros(size, np.float32), at_the_end)

    def own_block(self, size):
        region = constant(floats(size))
        scratch[region.start] = region.owner
        return region

    def rows(self, region, count, index, arena_rows=tape.Arena.rows):
        self._memory = scratch[region.start]
        return arena_rows(self, assembly.Region(None, 0, region.size), count, index)

    for module in (assembly, builder):
        patch.setattr(module, "constant", lambda values: constant(guarded(values, at_the_end)))
    patch.setattr(builder.Builder, "scratch", own_block)
    patch.setattr(tape.Arena, "rows", rows)
    patch.setattr(Recycler, "take", lambda self, size: floats(size))
    patch.setattr(CompiledWorker, "_allocate", lambda self: torch.from_numpy(floats(self.job.view.size)))


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=60)
@example((nn.Sequential(nn.Linear(205, 21), nn.ReLU(), nn.Linear(21, 3)), (205,)), 70, True, 0.0)
@example((nn.Sequential(*WINOGRAD, nn.Flatten(), nn.Linear(35 * 110, 3)), (2, 10, 11)), 7, True, 0.0)
@example((nn.Sequential(*WINOGRAD, nn.Flatten(), nn.Linear(35 * 110, 3)), (2, 10, 11)), 7, False, 0.0)
@example((Forward(recurring, inner=nn.LSTM(5, 19, batch_first=True), head=nn.Linear(19, 3)), (4, 5)), 7, True, 0.0)
@example((Forward(attending, inner=nn.TransformerEncoderLayer(6, 2, 9), head=nn.Linear(6, 3)), (5, 6)), 7, True, 0.0)
@given(models(dropout=True), st.integers(1, 70), st.booleans(), st.sampled_from([0.0, 0.5]))
def test_kernels_stay_inside_their_memory(drawn, size, at_the_end, momentum):
    model, shape = drawn
    data = [
        [torch.from_numpy(guarded(part.numpy(), at_the_end)) for part in pair] for pair in clients([size, 64], shape)
    ]
    method = fw.Method(local=fw.LocalSgd(batch_size="full", lr=0.01, momentum=momentum))
    expected = fw.simulate(model, data, data, method=method, rounds=1, workers=1, engine="compiled")
    with pytest.MonkeyPatch.context() as patch:
        guard_everything(patch, at_the_end)
        found = fw.simulate(model, data, data, method=method, rounds=1, workers=1, engine="compiled")
    assert found.clients.equals(expected.clients)


def test_a_queued_program_lives_until_it_has_run():
    values, queue = np.ones(5, np.float32), tape.Tape()
    program = assembly.Program([assembly.instruction(vectors.clear, out=values.ctypes.data, size=3)])
    queue.add(program)
    program = weakref.ref(program)
    assert program() is not None
    queue.flush()
    assert (values.tolist(), program()) == ([0, 0, 0, 1, 1], None)
