import copy
import math

import pytest
import torch
from opacus.accountants import RDPAccountant
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.methods.local.per_record import clipped_sum
from support import SCHEDULES, Forward, assert_close, assert_same_result, built_in, clients, flat, mlp

SITES = clients([120, 60, 200, 90, 60, 60])
pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


def run(model, train, rounds=1, parts=None, options=None, **settings):
    method = fw.Method(local=fw.DpSgd(**{"delta": 1e-5} | settings), **parts or {})
    return fw.simulate(model, train, method=method, rounds=rounds, **{"workers": 1} | (options or {}))


def clipped_by_autograd(model, x, y, clip, loss=F.cross_entropy):
    total = 0
    for row, label in zip(x, y, strict=True):
        gradients = torch.autograd.grad(loss(model(row[None]), label[None]), list(model.parameters()))
        gradient = torch.cat([each.flatten() for each in gradients])
        total = total + gradient * min(1, clip / gradient.norm())
    return total


@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 0.1]))])
@pytest.mark.parametrize("name", ["mlp", "lenet", "resnet8", "textcnn"])
def test_a_step_is_the_mean_of_the_rows_own_clipped_gradients(name, loss):
    [(x, y)] = clients([7], (1, 8, 8))
    x = torch.randint(0, 20, (7, 12)) if name == "textcnn" else x
    model = fw.build_model(name, x.shape[1:], 3, vocabulary=20 if name == "textcnn" else None)
    result = run(model, [(x, y)], noise_multiplier=1e-6, clip=0.8, lr=1, batch_size="full", options={"loss": loss})
    assert_close(flat(model) - flat(result.model), clipped_by_autograd(model, x, y, 0.8, loss) / 7, 1e-4)


def test_every_step_has_its_noise_even_with_an_empty_batch_or_a_broken_row():
    model, (x, y) = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 3)), SITES[1]
    model.append(Forward(lambda _, x: x, idle=nn.Linear(200, 200, bias=False)))
    result = run(model, [(x.index_fill(0, torch.arange(9), math.nan), y)], noise_multiplier=2, clip=0.5, batch_size=1)
    moved = result.model[2].idle.weight - model[2].idle.weight
    assert not result.failures and moved.std().item() == pytest.approx(0.05 * 2 * 0.5 * math.sqrt(60), rel=0.03)


def test_rows_are_sampled_independently_at_the_accounted_rate():
    model, rows = nn.Linear(400, 1, bias=False), (torch.eye(400), torch.zeros(400, 1))
    options = {"loss": lambda output, _: 100 * output.mean()}
    result = run(model, [rows], noise_multiplier=1e-6, lr=40, batch_size=40, epochs=5, options=options)
    times_drawn = (flat(model) - flat(result.model)).round()
    assert times_drawn.mean() == pytest.approx(5, abs=0.6) and times_drawn.var() == pytest.approx(4.5, abs=1.8)


def test_each_sites_epsilon_is_opacuss_own_for_its_size_and_turns():
    result = run(mlp(), SITES[:4], 3, {"schedule": fw.Sync(cohort=2)}, noise_multiplier=1.5, batch_size=30)
    for rows, turns, epsilon in result.clients["train_rows", "updates", "epsilon"].rows():
        accountant = RDPAccountant()
        accountant.history = [(1.5, 30 / rows, turns * math.ceil(rows / 30))]
        assert epsilon == pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)
    assert result.epsilon == result.clients["epsilon"].max() and result.privacy.unit == "record"
    assert "train_loss" not in result.history and not len(result.labels)


@pytest.mark.parametrize("rule", built_in(fw.Rule), ids=lambda rule: rule.kind)
def test_it_learns_within_its_budget_under_every_rule(rule):
    model, train = mlp(), clients([300] * 4)
    result = run(model, train, 3, {"rule": rule()}, epsilon=8, batch_size=100, lr=0.5, reproducible=True)
    x, y = map(torch.cat, zip(*train, strict=True))
    assert 7.9 < result.clients["nominal_epsilon"].min() <= result.privacy.epsilon <= 8
    assert F.cross_entropy(result.model(x), y) < F.cross_entropy(model(x), y)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule.kind)
def test_no_site_exceeds_its_budget_under_any_schedule(schedule):
    with pytest.warns(fw.ClientWarning, match="budget is spent"):
        result = run(mlp(), SITES, 300, {"schedule": schedule}, epsilon=2.6, noise_multiplier=3, batch_size="full")
    assert result.round < 300 and result.epsilon <= 2.6 and result.clients["updates"].max() == 3


class Listen(fw.Stage):
    needs = fw.Need.LOSSES
    heard: list

    def __call__(self, updates, state=None):
        self.heard.extend(updates.losses.tolist())
        return updates, state


def test_a_part_that_asks_for_losses_gets_them_with_noise_that_is_accounted_for():
    model, [(x, y)], stage = mlp(), clients([400]), Listen(heard=[])
    settings = {"noise_multiplier": 2, "batch_size": "full", "lr": 1e-9}
    asked, unasked = (run(model, [(x, y)], 150, {"stages": stages}, **settings) for stages in ([stage], []))
    errors = torch.tensor(stage.heard) - F.cross_entropy(model(x), y).item()
    assert abs(errors.mean()) < 0.02 and errors.std() == pytest.approx(3 * 2 * 3 / 400, rel=0.3)
    assert asked.epsilon > 1.05 * unasked.epsilon


def test_a_part_that_does_not_ask_learns_nothing_from_the_training_loss():
    stage = type("Overhear", (Listen,), {"needs": fw.Need.ROWS, "__module__": __name__})(heard=[])
    run(mlp(), SITES, parts={"stages": [stage]}, noise_multiplier=1)
    assert stage.heard == [0] * 6


def test_an_augmentation_sees_one_record_at_a_time():
    sizes = []
    run(mlp(), SITES[:1], noise_multiplier=1, options={"augment": lambda x, _: sizes.append(len(x)) or x})
    assert set(sizes[1:]) == {1}


def test_it_combines_with_secure_sums_and_repeats_only_when_asked_to():
    model, parts = mlp(), {"privacy": fw.Privacy(secure=True)}
    assert not torch.equal(*(flat(run(model, SITES, parts=parts, noise_multiplier=1).model) for _ in "ab"))
    one, other = (run(model, SITES, 2, parts, noise_multiplier=1, reproducible=True) for _ in "ab")
    assert_same_result(one, other)
    assert one.epsilon is None and one.privacy.secure and "epsilon" not in one.clients


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mlp(nn.BatchNorm1d(16)), "BatchNorm.*ModuleValidator.fix"),
        (
            Forward(
                lambda own, x: own.out((h := own.inner(x)) - h.mean(0)), inner=nn.Linear(6, 4), out=nn.Linear(4, 3)
            ),
            "mix no rows",
        ),
        (Forward(lambda own, x: F.linear(x, own.inner.weight), inner=nn.Linear(6, 3)), "each row's gradient"),
    ],
)
def test_a_model_whose_rows_are_not_apart_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        run(copy.deepcopy(model), SITES, noise_multiplier=1)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(16), persistent=False)

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 1e-4)
        return x - self.mean


def test_running_statistics_of_ones_own_are_refused():
    with pytest.raises(ValueError, match="buffers change as it runs"):
        run(mlp(Running()), SITES, noise_multiplier=1)


def on_tokens(pool, **embedding):
    layers = {"embed": nn.Embedding(50, 8, **embedding), "out": nn.Linear(8, 3)}
    tokens = torch.randint(1, 20, (40, 5)), torch.randint(0, 3, (40,))
    return Forward(lambda own, x: own.out(pool(own.embed(x), x)), **layers), [tokens]


def test_with_tokens_rows_that_mix_are_refused_and_a_masked_mean_is_not():
    with pytest.raises(ValueError, match="mix no rows"):
        run(*on_tokens(lambda h, _: (h.mean(1) @ h.mean(1).T).softmax(1) @ h.mean(1)), noise_multiplier=1)
    assert run(*on_tokens(lambda h, x: h.sum(1) / (x != 0).sum(1, keepdim=True)), noise_multiplier=1).epsilon


def test_a_layer_that_writes_to_its_weights_does_not_show_which_tokens_occur():
    model, train = on_tokens(lambda h, _: h.mean(1), max_norm=0.1)
    assert_close(flat(run(model, train, noise_multiplier=1, lr=1e-7).model), flat(model))


def test_bfloat16_gradients_are_clipped_and_summed_in_float32():
    model = nn.Linear(6, 3).bfloat16()
    sums = [
        clipped_sum(model, F.cross_entropy, torch.full((rows, 6), 9.0).bfloat16(), torch.zeros(rows).long(), 0.01)
        for rows in (1000, 1001)
    ]
    assert torch.cat([(sums[1][key] - sums[0][key]).flatten() for key in sums[0]]).norm() <= 0.0101
    assert run(model, SITES[:1], noise_multiplier=1).epsilon
