import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.core.randomness import global_state
from support import assert_close, clients, flat, full_batch, mlp, plain_local


def test_craft_rounds_match_a_plain_loop_with_pseudo_inverses(engine):
    model, train = mlp(), clients([10, 20, 50])
    method = fw.Method(local=full_batch(epochs=2).local, rule=fw.Craft(constraints="equality", step="unit"))
    found = fw.simulate(model, train, method=method, rounds=3, engine=engine)
    last, shares = torch.zeros(163), torch.tensor([10, 20, 50]) / 80
    for _ in range(3):
        rows = torch.stack(
            [flat(model) - plain_local(model, data, 2, lambda p: torch.optim.SGD(p, 0.05)) for data in train]
        )
        for layer in (slice(0, 112), slice(112, 163)):
            units, reference = F.normalize(rows[:, layer]), F.normalize(last[layer], dim=0)
            last[layer] = reference + units.pinverse() @ (shares - units @ reference)
        nn.utils.vector_to_parameters(flat(model) - 0.1 * last, model.parameters())
    assert_close(flat(found.model), flat(model), 1e-4)


def test_the_history_is_over_clients_not_rows(engine):
    test = clients([*range(1, 12), 300], seed=1)
    result = fw.simulate(mlp(), clients([40, 40]), test, rounds=3, engine=engine)
    accuracies = np.array([(result.model(x).argmax(1) == y).float().mean() for x, y in test])
    last = result.history.row(-1, named=True)
    expected = [accuracies.mean(), accuracies.std(), np.sort(accuracies)[:2].mean()]
    assert_close([last["accuracy"], last["accuracy_std"], last["accuracy_worst10"]], expected)
    assert_close(result.clients["accuracy"].to_list(), accuracies)
    assert result.history["round"].to_list() == [1, 2, 3]
    assert (result.history["seconds"] > 0).all()
    assert result.epsilon is None


def test_evaluating_less_changes_neither_the_model_nor_the_final_scores(engine):
    model, data = mlp(nn.Dropout()), clients([30] * 12)
    always = fw.simulate(model, data, data, rounds=5, engine=engine)
    seldom = fw.simulate(model, data, data, rounds=5, eval_every=2, eval_clients=1, engine=engine)
    assert torch.equal(flat(always.model), flat(seldom.model))
    assert seldom.history["accuracy_std"].to_list() == [None, 0, None, 0, always.history["accuracy_std"][-1]]


def test_the_callers_model_data_and_generators_are_untouched(engine):
    model, train = nn.Sequential(nn.ReLU(inplace=True), mlp(nn.Dropout())).eval(), clients([30, 30])
    before = flat(model), train[0][0].clone(), global_state()
    result = fw.simulate(model, train, train, rounds=2, engine=engine)
    assert torch.equal(flat(model), before[0])
    assert torch.equal(train[0][0], before[1])
    assert global_state() == before[2]
    assert not model.training
    assert not torch.equal(flat(result.model), before[0])


@pytest.mark.parametrize("rule", [fw.Mean(), fw.Craft()], ids=lambda rule: rule.kind)
def test_a_run_depends_on_its_seed_alone(engine, rule):
    model, train = mlp(nn.Dropout()), clients(range(5, 65))

    def run(seed, workers):
        def draw(_):
            return torch.rand(workers), np.random.rand(workers), [random.random() for _ in range(workers)]

        method = fw.Method(schedule=fw.Sync(cohort=30), rule=rule)
        options = {"seed": seed, "workers": workers, "engine": engine, "on_round": draw}
        return flat(fw.simulate(model, train, method=method, rounds=4, **options).model)

    assert torch.equal(run(0, 1), run(0, 2))
    assert torch.equal(run(0, 1), run(0, 5))
    assert not torch.equal(run(0, 1), run(1, 1))


def test_a_clients_state_waits_for_its_next_turn(engine):
    class FirstAndFifth(fw.Sync):
        def select(self, roster, state):
            return [0, 1] if roster.version in (0, 4) else [1], state

    seen = {}

    class Remembering(fw.LocalSgd):
        def __call__(self, work, state):
            super().__call__(work, None)
            mine = work.tensor(work.weights).clone()
            seen[work.client, work.version] = state, mine.clone()
            return mine

    method = fw.Method(schedule=FirstAndFifth(), local=Remembering())
    fw.simulate(mlp(), clients([30, 30]), method=method, rounds=5, engine=engine, workers=1)
    assert seen[0, 0][0] is None
    assert torch.equal(seen[0, 4][0], seen[0, 0][1])
    assert torch.equal(seen[1, 4][0], seen[1, 3][1])


def test_it_trains_alike_in_any_mode_of_the_caller(engine):
    model, train = mlp(), clients([30])
    expected = fw.simulate(model, train, rounds=1, engine=engine).model
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            assert torch.equal(flat(fw.simulate(model, train, rounds=1, engine=engine).model), flat(expected))


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(label_smoothing=0.1)], ids=["plain", "other loss"])
def test_each_class_is_scored_over_all_test_rows(engine, loss):
    model, test = nn.Linear(6, 4), clients([3, 150, 20], seed=1)
    result = fw.simulate(model, clients([40]), test, rounds=2, loss=loss, engine=engine)
    x, y = (torch.cat(column) for column in zip(*test, strict=True))
    expected = [(result.model(x[y == label]).argmax(1) == label).float().mean() for label in range(3)]
    assert_close([result.history[f"accuracy_class_{label}"][-1] for label in range(3)], expected)
    assert result.history["accuracy_class_3"].to_list() == [None, None]


def test_a_run_stops_at_its_target():
    data = clients([40] * 4)
    accuracies = fw.simulate(mlp(), data, data, method="fedbuff", target_accuracy=0.8).history["accuracy"]
    assert accuracies[:-1].max() < 0.8 <= accuracies[-1]
    sampled = fw.simulate(mlp(), data, data, method="fedbuff", target_accuracy=0.8, eval_clients=1)
    assert sampled.history["accuracy"][-1] == pytest.approx(sampled.clients["accuracy"].sum() / 4)
    assert sampled.history["accuracy"][-1] >= 0.8
    with pytest.raises(ValueError, match="needs test data"):
        fw.simulate(mlp(), data, target_accuracy=0.8)
