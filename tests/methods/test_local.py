from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from support import Forward, assert_close, clients, flat, full_batch, mlp, plain_fedavg


@pytest.mark.parametrize(
    "settings", [{}, {"momentum": 0.9}, {"weight_decay": 0.1}, {"momentum": 0.5, "weight_decay": 0.1}], ids=str
)
@pytest.mark.parametrize("proximal", [0.0, 0.7])
def test_sgd_takes_torchs_steps(engine, settings, proximal):
    model, train = mlp(), clients([5, 30, 150])
    method = full_batch(lr=0.1, epochs=4, proximal=proximal, **settings)
    expected = plain_fedavg(model, train, 2, 4, partial(torch.optim.SGD, lr=0.1, **settings), proximal=proximal)
    assert_close(flat(fw.simulate(model, train, method=method, rounds=2, engine=engine).model), expected)


@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"betas": (0.8, 0.9)}), ("Adagrad", {}), ("LBFGS", {"max_iter": 3})]
)
def test_any_torch_optimizer(engine, name, options):
    model, train = mlp(), clients([8, 30])
    local = fw.LocalTorch(optimizer=name, options=options, lr=0.01, batch_size="full", epochs=3)
    expected = plain_fedavg(model, train, 2, 3, partial(getattr(torch.optim, name), lr=0.01, **options))
    found = fw.simulate(model, train, method=fw.Method(local=local), rounds=2, engine=engine)
    assert_close(flat(found.model), expected, 1e-4)


def test_the_rate_decays_by_round(engine):
    model, train = mlp(), clients([10])
    found = fw.simulate(model, train, method=full_batch(lr=0.4, lr_decay=0.5), rounds=3, engine=engine)
    for lr in (0.4, 0.2, 0.1):
        weights = plain_fedavg(model, train, optimizer=partial(torch.optim.SGD, lr=lr))
        nn.utils.vector_to_parameters(weights, model.parameters())
    assert_close(flat(found.model), flat(model))


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (F.mse_loss, lambda x, y: x[:, :3]),
        (lambda output, y: (output.sum(1) - y).abs().mean(), lambda x, y: x[:, 0]),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), label_smoothing=0.1), lambda x, y: y),
        (None, lambda x, y: x[:, :3].softmax(1)),
        (None, lambda x, y: y.masked_fill(torch.arange(len(y)) % 3 == 0, -100)),
        (lambda output, y: output.var(0).sum(), lambda x, y: y),
    ],
    ids=["squares", "lambda", "weighted", "soft labels", "ignored labels", "couples the rows"],
)
def test_any_loss(engine, loss, targets):
    model, train = mlp(), [(x, targets(x, y)) for x, y in clients([7, 150])]
    found = fw.simulate(model, train, train, method=full_batch(epochs=2), rounds=2, loss=loss, engine=engine)
    loss = loss or F.cross_entropy
    assert_close(flat(found.model), plain_fedavg(model, train, 2, 2, loss=loss))
    assert_close(found.clients["test_loss"][0], loss(found.model(train[0][0]), train[0][1]).item())


def test_each_epoch_takes_every_row_once_in_a_new_order(engine):
    seen = []

    def loss(output, y):
        seen.append(y.tolist())
        return output.mean()

    train = [(torch.randn(45, 6), torch.arange(45.0))]
    fw.simulate(
        mlp(), train, method=fw.Method(local=fw.LocalSgd(epochs=2)), rounds=2, loss=loss, engine=engine, workers=1
    )
    assert [len(batch) for batch in seen[-12:]] == [20, 20, 5] * 4
    epochs = [(*a, *b, *c) for a, b, c in zip(seen[-12::3], seen[-11::3], seen[-10::3], strict=True)]
    assert all(sorted(epoch) == list(range(45)) for epoch in epochs)
    assert len(set(epochs)) == 4


def test_mini_batches_match_between_the_paths():
    model, train = mlp(), clients([1, 3, 21, 77])
    one, other = (fw.simulate(model, train, method="fedavg", rounds=3, engine=path) for path in ("compiled", "general"))
    assert_close(flat(one.model), flat(other.model))
    assert_close(one.history["train_loss"].to_list(), other.history["train_loss"].to_list())


def test_weight_decay_spares_parameters_that_the_model_does_not_use(engine):
    model = Forward(lambda m, x: m.used(x), used=nn.Linear(6, 3), spare=nn.Linear(2, 2))
    for local in (fw.LocalSgd(weight_decay=0.5), fw.LocalTorch(optimizer="adamw")):
        trained = fw.simulate(model, clients([9]), method=fw.Method(local=local), rounds=2, engine=engine).model
        assert torch.equal(flat(trained.spare), flat(model.spare))
        assert not torch.equal(flat(trained.used), flat(model.used))
