import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from support import Watch, assert_close, clients, flat, full_batch, mlp, plain_update, reference_cases

SIZES = [10, 40, 30, 20, 25, 15]


def tail(losses, weights, theta, **settings):
    updates = fw.Updates(torch.zeros(len(losses), 1), weights, losses=losses)
    return fw.Superquantile(theta=theta, **settings)(updates, None)[0].weights.numpy()


def method(theta=0.5, **parts):
    return fw.Method(**{"local": full_batch().local, "stages": [fw.Superquantile(theta=theta)]} | parts)


def losses_of(model, train, loss=F.cross_entropy):
    return np.array([loss(model.eval()(x), y).item() for x, y in train])


def test_reference_cases():
    for case in reference_cases("superquantile.json"):
        given = case["losses"], case["weights"], case["theta"]
        assert_close(tail(*given), case["expected_weights"], 1e-9)
        assert np.flatnonzero(tail(*given)).tolist() == case["tail"]
        assert_close(tail(*given, boundary="filter"), case["filter_weights"], 1e-9)
        assert fw.superquantile(case["losses"], case["theta"], case["weights"]) == pytest.approx(
            case["value"], abs=1e-9
        )


@given(st.integers(0, 10**6), st.integers(1, 30), st.floats(0.01, 1))
def test_it_solves_its_linear_program(seed, rows, theta):
    random = np.random.default_rng(seed)
    losses, shares = random.normal(size=rows).round(1), random.dirichlet(np.ones(rows))
    solved = linprog(-losses, A_eq=np.ones((1, rows)), b_eq=[1], bounds=[(0, share / theta) for share in shares])
    assert fw.superquantile(losses, theta, shares) == pytest.approx(-solved.fun, abs=1e-6)


def test_shares_may_be_equal():
    assert_close(tail([1, 2, 3, 4], [90, 5, 1, 4], 0.5, shares="equal"), [0, 0, 0.5, 0.5])


def test_a_tail_of_about_one_client_is_pointed_out():
    with pytest.warns(UserWarning, match="theta 0.25 of 4 clients"):
        tail([1, 2, 3, 4], None, 0.25)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        *((lambda theta=theta: fw.Superquantile(theta=theta), "theta") for theta in (0, 1.1, float("nan"))),
        (lambda: tail([1, np.nan], None, 1), r"finite losses.*clients \[1\]"),
        (lambda: fw.Superquantile()(fw.Updates(torch.eye(4))), "needs each client's loss"),
        (lambda: fw.superquantile([1, 2], 0.5, [1]), "a weight for each"),
        (lambda: fw.superquantile([], 0.5), "a list of values"),
        (lambda: fw.superquantile([1, 2], 0.5, [0, 0]), "not all zero"),
        (lambda: fw.superquantile([1, 2], 0), "theta"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("rule", [fw.Mean(), fw.Craft(), fw.Omg()], ids=repr)
@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss(label_smoothing=0.2)])
def test_a_round_is_the_tails_updates_with_the_tails_weights(engine, rule, loss):
    model, train = mlp(), clients(SIZES)
    weights = tail(losses_of(model, train, loss), SIZES, 0.5)
    result = fw.simulate(model, train, method=method(rule=rule), rounds=1, engine=engine, loss=loss)
    watch = Watch()
    fw.simulate(model, train, method=method(stages=[watch]), rounds=1, loss=loss)
    [everyone] = watch.seen
    direction, _ = rule(everyone.replace(weights=weights[everyone.clients]))
    assert_close(flat(result.model), flat(model) - direction)
    assert result.clients["updates"].to_list() == (weights > 0).tolist()
    assert result.history.select("clients", "rested").row(0) == ((weights > 0).sum(), (weights == 0).sum())


def test_only_the_tail_trains_and_uploads(engine):
    trained = []

    class Noting(fw.LocalSgd):
        def __call__(self, work, state):
            trained.append(work.client)
            return super().__call__(work, state)

    model, train = mlp(), clients([20] * 6)
    result = fw.simulate(model, train, method=method(local=Noting()), rounds=1, engine=engine, workers=1)
    assert sorted(trained) == sorted(losses_of(model, train).argsort()[3:])
    assert result.history["bytes_sent"][0] == (6 + 3) * 4 * len(flat(model))


@pytest.mark.parametrize("middle", [nn.Dropout(0.9), nn.BatchNorm1d(16), nn.BatchNorm1d(16, track_running_stats=False)])
def test_losses_are_measured_in_evaluation_mode_on_each_clients_own_rows(middle):
    model, train, watch = mlp(middle), clients([3, 4, 5] * 30), Watch()
    fw.simulate(model, train, method=method(stages=[fw.Superquantile(theta=1), watch]), rounds=1, engine="general")
    assert_close(watch.seen[0].losses, losses_of(model, train)[watch.seen[0].clients])


def test_small_clients_share_their_forward_passes():
    model, batches = mlp(), []
    model.register_forward_pre_hook(lambda module, given: None if module.training else batches.append(len(given[0])))
    fw.simulate(model, clients([2] * 200), method=method(schedule=fw.Sync(cohort=200)), rounds=1, workers=1)
    assert sum(batches) >= 400 and len(batches) < 50


def test_theta_one_is_fedavg(engine):
    model, train = mlp(), clients(SIZES)
    results = [fw.simulate(model, train, method=each, rounds=3, engine=engine) for each in (method(1), full_batch())]
    assert_close(*(flat(result.model) for result in results), 1e-6)


def test_when_a_tail_client_fails_the_rest_of_the_tail_share_its_weight(engine):
    model, train = mlp(), clients(SIZES)
    weights = tail(losses_of(model, train), SIZES, 0.5)
    failing = int(weights.argmax())

    class Failing(fw.LocalSgd):
        def __call__(self, work, state):
            super().__call__(work, state)
            work.blend(work.weights, float("nan") if work.client == failing else 1.0, work.weights)

    with pytest.warns(fw.ClientWarning, match=f"left out client {failing}"):
        result = fw.simulate(model, train, method=method(local=Failing(batch_size="full")), rounds=1, engine=engine)
    weights[failing] = 0
    rows = torch.stack([plain_update(model, flat(model), data) for data in train])
    assert_close(flat(result.model), flat(model) - torch.tensor(weights / weights.sum()).float() @ rows)


def test_a_client_whose_loss_is_not_finite_gives_its_place_to_a_spare_one():
    train, schedule = clients([20] * 8), fw.Sync(cohort=6, over_selection=0.4)
    train[0][0][0, 0] = float("nan")
    with pytest.warns(fw.ClientWarning, match=r"client 0 \(NaN"):
        history = fw.simulate(mlp(), train, method=method(schedule=schedule), rounds=6).history
    assert set(history.select("clients", "rested").rows()) == {(3, 3)}


def test_a_run_whose_tail_always_diverges_stops():
    with pytest.raises(fw.TrainingError, match="every client failed that did not rest"), pytest.warns(fw.ClientWarning):
        fw.simulate(mlp(), clients([20] * 6), method=method(local=fw.LocalSgd(lr=1e9)), rounds=5)


def test_it_lowers_the_loss_of_the_worst_served():
    means = [0.0] * 8 + [10.0] * 2
    train = [(torch.zeros(5, 1), torch.full((5, 1), mean)) for mean in means]
    found = []
    for theta in (1, 0.4):
        result = fw.simulate(nn.Linear(1, 1), train, train, method=method(theta), loss=F.mse_loss, rounds=60, tail=0.4)
        found.append((result.model.bias.item(), result.history["test_loss_superquantile"][-1]))
    assert found[0] == pytest.approx((2, (64 + 4) / 2), abs=0.2)
    assert found[1] == pytest.approx((5, 25), abs=0.6)
