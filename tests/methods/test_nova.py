import pytest
import torch
from torch import nn

import fedweave as fw
from support import assert_close, clients, flat, mlp


def test_by_hand():
    updates, _ = fw.FedNova()(fw.Updates(torch.tensor([[2.0], [12.0]]), [1, 3], steps=[1, 4]))
    assert_close(fw.Mean()(updates)[0], [(0.25 * 1 + 0.75 * 4) * (0.25 * 2 / 1 + 0.75 * 12 / 4)])


@pytest.mark.parametrize("settings", [{}, {"momentum": 0.9}, {"proximal": 2.0}], ids=str)
def test_opposed_gradients_cancel_whatever_the_steps(engine, settings):
    """Weighted by size, the clients' constant gradients add up to zero, so the model must stay."""
    model = nn.Linear(1, 1, bias=False)
    train = [(torch.full((20, 1), 5.0), torch.zeros(20)), (torch.full((100, 1), -1.0), torch.zeros(100))]

    def moved(*stages):
        method = fw.Method(local=fw.LocalSgd(**settings), stages=stages)
        result = fw.simulate(model, train, method=method, rounds=1, loss=lambda out, _: out.mean(), engine=engine)
        return (flat(result.model) - flat(model)).abs().item()

    assert moved(fw.FedNova()) < 1e-5 < 0.1 < moved()


def test_streamed_sums_match_rows(engine):
    class Rows(fw.Stage):
        def __call__(self, updates, state=None):
            return updates.replace(matrix=updates.matrix.clone()), state

    model, train = mlp(), clients([5, 50, 90])
    streamed, kept = (
        flat(fw.simulate(model, train, method=fw.Method(stages=stages), rounds=3, engine=engine).model)
        for stages in ([fw.FedNova()], [Rows(), fw.FedNova()])
    )
    assert_close(streamed, kept)
