import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.core.messages import Task
from fedweave.methods.local.stablefdg import styles
from fedweave.methods.local.stablefdg.attention import partners_of
from support import Forward, assert_close, clients, flat, full_batch, mlp

IMAGES = (1, 8, 8)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_restyling_is_instance_norm_with_another_style():
    features, new = torch.randn(4, 3, 5, 5) * 2 + 1, torch.rand(4, 2, 3) + 0.5
    found = styles.restyled(features, styles.style_of(features), new)
    assert_close(found, F.instance_norm(features, eps=1e-6) * new[:, 1, :, None, None] + new[:, 0, :, None, None])
    assert_close(styles.style_of(found), new)


def test_shifting_keeps_a_spread_out_half_and_draws_the_rest_from_the_summary(random):
    own = torch.cat([torch.rand(399, 2, 3), torch.full((1, 2, 3), 50.0)])
    summary = torch.tensor([[[-20.0] * 3, [0.0] * 3], [[2.0] * 3, [1.0] * 3]])
    found = styles.shifted(own, summary, random)
    kept = (found == own).all(2).all(1)
    assert kept.sum() == 200 and kept[-1]
    assert_close([found[~kept, 0].mean(), found[~kept, 0].std()], [-20, 2], 0.1)
    assert found[:, 1].min() == 0


def test_copies_balance_the_classes_and_are_pushed_outward(random):
    labels = torch.tensor([7] * 6 + [2] * 2 + [4])
    assert (
        torch.cat([labels, labels[styles.balancing(labels, random)]]).unique(return_counts=True)[1].tolist() == [6] * 3
    )
    assert styles.explored(torch.tensor([1.0, 3, 3]), 2, 3).tolist() == [1, 3, 6]


def test_a_partner_is_another_row_of_the_class_where_there_is_one(random):
    assert partners_of(torch.tensor([0, 1, 0, 2, 1]), random).tolist() == [2, 4, 0, 3, 1]


def test_attention_by_its_definition():
    x, plain = torch.randn(3, *IMAGES), fw.build_model("resnet8", IMAGES, 3)
    model, partners = fw.StableFdg().prepare(plain, x), torch.tensor([1, 0, 2])
    features = plain[:-3](x).flatten(2).transpose(1, 2)
    queries, keys = (F.normalize(layer(features), dim=2) for layer in (model.queries, model.keys))
    shares = (keys @ ((queries + queries[partners]) / 2).transpose(1, 2)).mean(2).softmax(1)
    both = torch.cat([features.mean(1), torch.einsum("rp,rpc->rc", shares, features)], 1)
    expected = F.linear(both, torch.cat([plain.fc.weight, model.attended.weight], 1), plain.fc.bias)
    assert_close(model(x, partners), expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("resnet18", ("layer1", "layer2", "layer3")), ("lenet", ("2", "5")), ("mlp", ("2", "4"))],
)
def test_the_usual_stages(name, expected):
    assert fw.StableFdg().fitted(fw.build_model(name, IMAGES, 3), *clients([2], IMAGES)[0]).stages == expected


def test_each_client_gets_another_participants_summary():
    model, train, briefs = fw.build_model("lenet", IMAGES, 3), clients([30, 25], IMAGES), {}

    class Noting(fw.StableFdg):
        def __call__(self, work, state):
            briefs[work.client] = work.brief

    fw.simulate(model, train, method=fw.Method(local=Noting()), rounds=1, workers=1)
    for client, (x, _) in enumerate(train):
        features = model[:3](x).detach().flatten(2)
        own = torch.stack([features.mean(2), (features.var(2, correction=0) + 1e-6).sqrt()], 1)
        assert_close(briefs[1 - client], torch.stack([own.mean(0), own.std(0, correction=0)]))
    assert fw.StableFdg().brief(Task(0, 0, 0, None, 0), {0: torch.ones(1)}) is None


def test_with_no_chance_of_restyling_a_dense_model_trains_as_under_fedavg():
    model, train = mlp(), clients([30, 25])
    never, always, plain = (
        flat(fw.simulate(model, train, method=fw.Method(local=local), rounds=2).model)
        for local in (*(fw.StableFdg(chance=chance, batch_size="full") for chance in (0, 1)), full_batch().local)
    )
    assert_close(never, plain)
    assert (always - plain).abs().max() > 1e-4


def test_a_model_with_shortcuts_batch_norm_and_its_own_reshape():
    def forward(m, x):
        rows, x = len(x), m.first(x).relu_()
        return m.head((x + m.norm(m.second(x))).mean((2, 3)).view(rows, -1)).log_softmax(1)

    layers = {"first": nn.Conv2d(1, 4, 3), "second": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)}
    model, train = Forward(forward, head=nn.Linear(4, 3), **layers), clients([21, 1, 8], IMAGES)
    method = fw.Method(local=fw.StableFdg(chance=1))
    result = fw.simulate(model, train, train, method=method, rounds=2, loss=F.nll_loss)
    assert not result.failures
    assert_close(result.model.eval()(train[0][0]).exp().sum(1), torch.ones(21))


def test_a_model_with_no_hidden_layer_trains_as_under_fedavg_with_a_warning():
    model, train = nn.Linear(6, 3), clients([9, 30])
    with pytest.warns(UserWarning, match="restyles none"):
        found = fw.simulate(model, train, method="stablefdg", rounds=2)
    assert_close(flat(found.model), flat(fw.simulate(model, train, method="fedavg", rounds=2).model))


def test_layers_whose_first_axis_is_not_the_batch_are_not_restyled():
    model = Forward(lambda m, x: m.head(m.each(x.T[:, :, None]).mean(0)), each=nn.Linear(1, 4), head=nn.Linear(4, 3))
    with pytest.raises(ValueError, match="cannot restyle 'each'"):
        fw.simulate(model, clients([25]), method=fw.Method(local=fw.StableFdg(stages=["each"])))
