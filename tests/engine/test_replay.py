"""The differentiable copy of local training, against plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.core.replay import Turn
from fedweave.engine.job import prepare_job
from fedweave.engine.replay.model import ModelReplay
from support import Forward, assert_close, clients, flat, mlp, plain_local


def replay_of(model, train, loss=None, **local):
    job = prepare_job(model, fw.Method(local=fw.LocalSgd(**local)).pipeline(), train, None, loss)
    return ModelReplay(job), job.view.read(model)


def encoded(replay, x, y):
    """Real rows in the form that is optimised."""
    (zero, zero_y), (one, one_y) = (replay.decode(torch.full_like(x, at), torch.full((1, 3), at)) for at in (0.0, 1.0))
    targets = (y - zero_y) / (one_y - zero_y) if y.is_floating_point() else 100.0 * F.one_hot(y, 3)
    return ((x - zero) / (one - zero))[None], targets[None].to(x.dtype)


def log_softmax_model():
    return nn.Sequential(mlp(), nn.LogSoftmax(1))


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (mlp, F.cross_entropy),
        (lambda: mlp(nn.BatchNorm1d(16)), F.cross_entropy),
        (mlp, nn.CrossEntropyLoss(label_smoothing=0.2)),
        (mlp, nn.CrossEntropyLoss(weight=torch.tensor([0.01, 0.05, 0.002]))),
        (mlp, nn.CrossEntropyLoss(ignore_index=0)),
        (mlp, lambda output, y: F.mse_loss(output, F.one_hot(y, 3).float())),
        (mlp, lambda output, y: F.cross_entropy(output[y >= 0], y[y >= 0])),
        (lambda: Forward(lambda m, x: m.a(x) if m.training else m.a(x).softmax(1), a=mlp()), F.cross_entropy),
        (log_softmax_model, F.nll_loss),
        (mlp, F.mse_loss),
        (lambda: Forward(lambda m, x: m.used(x), used=nn.Linear(6, 3), unused=nn.Linear(2, 2)), F.cross_entropy),
    ],
)
@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.9, "weight_decay": 0.1}])
def test_replaying_real_data_gives_the_clients_own_update(build, loss, sgd):
    model, [(x, y)] = build(), clients([12])
    y = x[:, :3] * 5 + 2 if loss is F.mse_loss else y
    replay, start = replay_of(model, [(x, y)], loss, batch_size="full", epochs=4, lr=0.1, lr_decay=0.5, **sgd)
    found = replay.prepare([Turn(start, 1, 12)], 4)(*encoded(replay, x, y))[0]
    expected = flat(model) - plain_local(model, (x, y), 4, lambda p: torch.optim.SGD(p, 0.05, **sgd), loss)
    assert_close(found.detach(), expected)
    assert all(torch.equal(start.buffers[name], value) for name, value in model.named_buffers())


def test_the_proximal_term_is_replayed_and_dropout_is_not():
    model, [data] = mlp(nn.Dropout()), clients([12])
    replay, start = replay_of(model, [data], batch_size="full", epochs=3, proximal=2.0)
    expected = plain_local(model.eval(), data, 3, lambda p: torch.optim.SGD(p, 0.05), proximal=2.0)
    assert_close(replay.prepare([Turn(start, 0, 12)], 9)(*encoded(replay, *data))[0].detach(), flat(model) - expected)


def test_steps_that_share_a_gradient_are_fewer_and_longer():
    model, [data] = mlp(), clients([12])
    replay, start = replay_of(model, [data], batch_size=5, epochs=2)  # six steps
    expected = flat(model) - plain_local(model, data, 2, lambda p: torch.optim.SGD(p, 0.15))
    assert_close(replay.prepare([Turn(start, 0, 12)], 2)(*encoded(replay, *data))[0].detach(), expected)


@pytest.mark.parametrize("middle", [nn.Identity(), nn.BatchNorm1d(16)], ids=str)
def test_a_batch_of_turns_equals_each_alone_in_value_and_in_slope(middle):
    replay, start = replay_of(mlp(middle), clients([12]), batch_size=5, momentum=0.5)
    turns = [Turn(start, 0, 3), Turn(fw.Snapshot(start.weights * 0.5, start.buffers), 0, 40)]
    x, y = torch.randn(2, 4, 6, requires_grad=True), torch.randn(2, 4, 3)
    together = replay.prepare(turns, 3)(x, y)
    alone = torch.cat([replay.prepare([turns[at]], 3)(x[at : at + 1], y[at : at + 1]) for at in range(2)])
    assert replay.together > 1
    assert_close(together.detach(), alone.detach())
    assert_close(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (together, alone)))


def test_the_slope_matches_finite_differences():
    replay, start = replay_of(mlp().double(), clients([12]), batch_size=5, momentum=0.5)
    inputs = [torch.randn(1, 2, width, dtype=torch.float64, requires_grad=True) for width in (6, 3)]
    assert torch.autograd.gradcheck(replay.prepare([Turn(start, 0, 12)], 3), inputs, fast_mode=True)


def test_whole_numbers_for_a_single_logit_are_targets_rather_than_classes():
    def loss(output, y):
        return F.binary_cross_entropy_with_logits(output.squeeze(1), y.float())

    model, [(x, y)] = nn.Linear(6, 1), clients([30], classes=2)
    replay, start = replay_of(model, [(x, y)], loss, batch_size="full")
    standardised = ((y - y.float().mean()) / y.float().std(correction=0))[None]
    inputs = ((x - x.mean()) / x.std(correction=0))[None]
    expected = flat(model) - plain_local(model, (x, y), 1, lambda p: torch.optim.SGD(p, 0.05), loss)
    assert_close(replay.prepare([Turn(start, 0, 30)], 1)(inputs, standardised)[0].detach(), expected)


def test_rounding_keeps_probabilities_within_their_range():
    for positives in range(1, 192, 5):
        train = [(torch.randn(192, 6), (torch.arange(192) < positives).float()[:, None])]
        replay, _ = replay_of(nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), train, nn.BCELoss())
        x, y = torch.zeros(2, 6), torch.tensor([[-1e3], [1e3]])
        replay.confine(x, y)
        low, high = replay.decode(x, y)[1].flatten().tolist()
        assert 0 <= low < 1e-6 > 1 - high >= 0


@pytest.mark.parametrize("middle", [nn.Identity(), Forward(lambda m, x: F.dropout(x, 0.5, m.training))])
def test_gradient_hooks_are_replayed_and_functional_dropout_is_not(middle):
    model, [data] = mlp(middle), clients([12])
    model[0].weight.register_hook(lambda gradient: gradient * (torch.arange(6) > 2))
    replay, start = replay_of(model, [data], batch_size="full")
    expected = flat(model) - plain_local(model.eval(), data, 1, lambda p: torch.optim.SGD(p, 0.05))
    expected[:96].view(16, 6)[:, :3] = 0
    assert_close(replay.prepare([Turn(start, 0, 12)], 1)(*encoded(replay, *data))[0].detach(), expected)
