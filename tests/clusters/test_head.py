"""Heads by themselves, on the numbers of the specification."""

import math

import numpy as np
import pytest
import torch

import fedweave as fw
from fedweave.clusters.head import Head, HeadState, Place
from fedweave.clusters.messages import Message
from support import assert_close


def heads_on(edges, masses, start=None, rule=None):
    names, start = list(map(str, range(len(masses)))), start or fw.Snapshot(torch.zeros(1, dtype=torch.float64))
    kin = {name: [str(a + b - int(name)) for a, b in edges if int(name) in (a, b)] for name in names}
    places = [Place(name, "f", "basis", float(mass), kin[name], []) for name, mass in zip(names, masses, strict=True)]
    return [Head(place, HeadState(start), [slice(None)], None, rule) for place in places]


def exchange(heads, models, lost=()):
    for at, (head, model) in enumerate(zip(heads, models, strict=True)):
        for receiver, message in head.publish(model).items():
            if (at, int(receiver)) not in lost:
                heads[int(receiver)].receive(message)
    return [head.mix(model) for head, model in zip(heads, models, strict=True)]


def snapshots(values):
    return [fw.Snapshot(torch.as_tensor(value, dtype=torch.float64).reshape(-1)) for value in values]


def values_of(models):
    return torch.cat([model.weights for model in models])


@pytest.mark.parametrize(("masses", "once", "limit"), [((1, 1, 1), (1, 4, 7), 4), ((1, 2, 5), (1.5, 4.25, 8.2), 6.375)])
def test_gossip_on_a_path(masses, once, limit):
    heads = heads_on([(0, 1), (1, 2)], masses)
    assert_close(values_of(models := exchange(heads, snapshots([0, 3, 9]))), once, 1e-12)
    for _ in range(120):
        models = exchange(heads, models)
    assert_close(values_of(models), [limit] * 3, 1e-9)


@pytest.mark.parametrize(("size", "factor"), [(4, 0.333), (8, 0.805), (16, 0.949)])
def test_a_rings_disagreement_shrinks_at_the_known_rate(size, factor):
    heads, wave = heads_on([(at, (at + 1) % size) for at in range(size)], [1] * size), torch.arange(size) / size
    after = values_of(exchange(heads, before := snapshots((wave * math.tau).cos())))
    assert after.norm() / values_of(before).norm() == pytest.approx(factor, abs=1e-3)


def test_an_absent_neighbours_share_stays_and_a_message_counts_once():
    first, middle, _ = heads_on([(0, 1), (1, 2)], [1] * 3)
    (old, new), [own] = (first.publish(model)["1"] for model in snapshots([30, 0])), snapshots([3])
    for message in (new, old):
        middle.receive(message)
    assert middle.mix(own).weights.item() == 2
    middle.receive(new)
    assert middle.mix(own) is own and not middle.state.ignored


def test_float_buffers_mix_and_the_others_stay():
    def model(value):
        buffers = {"mean": torch.tensor([value, -math.inf]), "count": torch.tensor(int(value))}
        return fw.Snapshot(torch.tensor([value, 0.1]), buffers)

    mixed, _ = exchange(heads_on([(0, 1)], [1, 1], model(0.0)), [model(0.0), model(4.0)])
    assert torch.equal(mixed.weights, torch.tensor([2, 0.1]))
    assert (mixed.buffers["mean"].tolist(), mixed.buffers["count"].item()) == ([2, -math.inf], 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tensors": {"weights": torch.tensor([math.nan], dtype=torch.float64)}}, "not finite"),
        ({"tensors": {"weights": torch.zeros(2, dtype=torch.float64)}}, "misshapen"),
        ({"tensors": {"weights": "text"}}, "misshapen"),
        ({"tensors": {}}, "other tensors"),
        ({"sender": "2"}, "no neighbour"),
        ({"basis": "other"}, "another first model"),
        ({"mass": -1.0}, "out of range"),
        ({"sequence": "1"}, "no head's message"),
        (None, "not a whole state"),
    ],
)
def test_a_message_that_does_not_fit_is_ignored_and_recorded(change, reason):
    head, other, _ = heads_on([(0, 1), (1, 2)], [1] * 3)
    good, [own] = other.publish(snapshots([6])[0])["0"], snapshots([0])
    head.receive(Message.from_bytes(good)._replace(**{"sequence": 9} | change).to_bytes() if change else good[:-1])
    assert head.mix(own) is own and reason in head.state.ignored[0]
    head.receive(good)
    assert head.mix(own).weights.item() == 2


@pytest.mark.parametrize("rule", [fw.Craft(), fw.Omg()], ids=lambda rule: rule.kind)
def test_under_a_rule_heads_agree_with_a_central_server_and_again_after_a_loss(rule):
    central, masses, state = torch.zeros(5, dtype=torch.float64), [1, 2, 4], None
    heads = heads_on([(0, 1), (0, 2), (1, 2)], masses, fw.Snapshot(central), rule)
    models = [fw.Snapshot(central)] * 3

    def trained(models):
        updates = torch.randn(3, 5, dtype=torch.float64) + 1
        return updates, [fw.Snapshot(model.weights - update) for model, update in zip(models, updates, strict=True)]

    for steps in range(3):
        updates, models = trained(models)
        direction, state = rule(fw.Updates(updates, masses, course=fw.Course(np.arange(3), steps=steps)), state)
        models, central = exchange(heads, models), central - direction
        assert_close(values_of(models), central.repeat(3), 1e-9)
    models = exchange(heads, trained(models)[1], lost=[(0, 1)])
    assert torch.equal(models[0].weights, models[2].weights) and not torch.equal(models[0].weights, models[1].weights)
    for _ in range(2):
        models = exchange(heads, trained(models)[1])
        assert torch.equal(values_of(models), models[0].weights.repeat(3))
