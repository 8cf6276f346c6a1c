import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.methods.presets import PRESETS
from support import SCHEDULES, assert_close, clients, flat, full_batch, mlp, path_for, plain_fedavg, synchronous


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(
    ("value", "reason"),
    [(float("nan"), "values in the data"), (float("inf"), "values in the data"), (1e20, "diverged")],
)
def test_a_bad_client_is_named_and_left_out(engine, name, value, reason):
    model, train = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)), clients([20, 15, 10, 12])
    train[2][0][4:6, 1] = value
    method, engine = synchronous(name), path_for(name, engine)
    with pytest.warns(fw.ClientWarning, match=rf"round [12]: left out client 2 \(.*{reason}"):
        result = fw.simulate(model, train, method=method, rounds=2, engine=engine)
    without = fw.simulate(model, train[:2] + train[3:], method=method, rounds=2, engine=engine)
    # These count the population, draw by a client's index, or give the client a part of the tail before it fails.
    differs = name.startswith(("scaffold", "fedga", "fedsr", "stablefdg", "superquantile"))
    assert_close(flat(result.model), flat(without.model), 0.05 if differs else 1e-4)
    assert [failure[:2] for failure in result.failures] == [(1, 2), (2, 2)]
    assert result.clients["failed_updates"].to_list() == [0, 0, 2, 0]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.parametrize("rule", ["mean", "craft"])
def test_a_bad_client_is_left_out_under_every_schedule(engine, schedule, rule):
    train = clients([20, 15, 10, 12, 9, 30])
    train[2][0][4, 1] = float("nan")
    method = fw.Method(schedule=schedule, rule=rule)
    with pytest.warns(fw.ClientWarning, match=r"round \d+: left out client 2 \(NaN"):
        result = fw.simulate(mlp(), train, method=method, rounds=20, engine=engine, clock=fw.Clock(spread=0.3))
    assert flat(result.model).isfinite().all()
    assert {failure.client for failure in result.failures} == {2}
    assert (result.clients["updates"] > 0).to_list() == [True, True, False, True, True, True]
    if isinstance(schedule, fw.Buffered):
        assert set(result.history["clients"]) == {schedule.size}


def test_a_buffer_that_failures_keep_from_filling_stops_the_run():
    train = clients([20, 20, 20])
    train[1][0].fill_(float("nan"))
    with pytest.raises(fw.TrainingError, match=r"round 1: the buffer cannot fill.*client 1 \(NaN"):
        fw.simulate(mlp(), train, method=fw.Method(schedule=fw.Buffered(size=3)))


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.filterwarnings("ignore::fedweave.core.errors.ClientWarning")
def test_the_run_stops_under_every_schedule_if_every_client_fails(schedule):
    with pytest.raises(fw.TrainingError, match=r"every client failed.*diverged"):
        fw.simulate(mlp(), clients([40] * 6), method=fw.Method(schedule=schedule, local=fw.LocalSgd(lr=1e12)))


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.AvgPool2d(2)], ids=str)
@pytest.mark.parametrize("place", [(0, 0), (3, 3), (7, 7)])
def test_a_nan_does_not_hide_behind_pooling(engine, pool, place):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), pool, nn.Flatten(), nn.Linear(36, 3))
    train = clients([20, 20], (1, 8, 8))
    train[1][0][5, 0][place] = float("nan")
    with pytest.warns(fw.ClientWarning, match="client 1"):
        result = fw.simulate(model, train, method=full_batch(), rounds=1, engine=engine)
    assert_close(flat(result.model), plain_fedavg(model, train[:1]))


def test_a_nan_stays_out_of_running_statistics():
    model, train = mlp(nn.BatchNorm1d(16)), clients([20, 20])
    train[1][0][0, 0] = float("nan")
    with pytest.warns(fw.ClientWarning, match="client 1"):
        trained = fw.simulate(model, train, rounds=2).model
    assert all(values.isfinite().all() for values in trained.state_dict().values())


def test_a_nan_in_test_data_counts_as_a_wrong_answer(engine):
    train = clients([20, 20])
    test = [train[0], (torch.full((5, 6), float("nan")), torch.zeros(5))]
    with pytest.warns(fw.ClientWarning, match=r"client 1 \(test data\)"):
        result = fw.simulate(mlp(), train, test, rounds=1, engine=engine)
    assert result.clients["accuracy"][1] == 0
    assert result.history["test_loss"][0] == result.clients["test_loss"][0]


@pytest.mark.parametrize("name", ["fedavg", "craft"])
def test_the_run_stops_if_every_client_fails(engine, name):
    method = fw.Method(local=fw.LocalSgd(lr=1e12), rule=fw.preset(name).rule)
    with pytest.raises(fw.TrainingError, match=r"round 1: every client failed: clients 0, 1 \(training diverged\)"):
        fw.simulate(mlp(), clients([40, 40]), method=method, engine=engine)


def test_one_unlucky_cohort_does_not_stop_the_run(engine):
    train = clients([20, 20, 20])
    train[0][0].fill_(float("nan"))
    with pytest.warns(fw.ClientWarning, match="client 0"):
        result = fw.simulate(mlp(), train, method=fw.Method(schedule=fw.Sync(cohort=1)), rounds=20, engine=engine)
    assert set(result.history["clients"]) == {0, 1}


def test_large_targets_are_not_taken_for_divergence(engine):
    train = [(x, 1e6 * x[:, :1]) for x, _ in clients([40, 40])]
    result = fw.simulate(nn.Linear(6, 1), train, method="fedavg", rounds=80, loss=F.mse_loss, engine=engine)
    assert_close(result.model.weight.detach()[0] / 1e6, [1, 0, 0, 0, 0, 0], 1e-2)


@pytest.mark.parametrize("name", ["fedavg", "craft"])
def test_empty_clients_are_named_and_skipped(engine, name):
    model, [full] = mlp(), clients([40])
    data = [(torch.zeros(0, 6), torch.zeros(0)), ([], []), full]
    method = fw.Method(local=full_batch().local, rule=fw.preset(name).rule)
    with pytest.warns(fw.ClientWarning, match=r"clients 0, 1 \((train|test) data\): no rows"):
        result = fw.simulate(model, data, data, method=method, rounds=2, engine=engine)
    assert_close(flat(result.model), plain_fedavg(model, [full], 2))
    assert result.history["accuracy_std"].to_list() == [0, 0]


@pytest.mark.parametrize("middle", [nn.Identity(), nn.BatchNorm1d(16)], ids=["plain", "BatchNorm"])
def test_clients_of_1_3_and_21_rows_all_train(middle):
    class Watch(fw.Stage):
        def __call__(self, updates, state=None):
            assert sorted(updates.steps.tolist()) == [1, 1, 2]
            assert (updates.matrix.norm(dim=1) > 0).all()
            return updates, state

    result = fw.simulate(mlp(middle), clients([1, 3, 21]), method=fw.Method(stages=[Watch()]), rounds=2)
    assert result.history["clients"].to_list() == [3, 3]


@pytest.mark.parametrize(
    ("schedule", "slowness"),
    [(fw.Delayed(), 1), (fw.Tiers(), 3), (fw.Buffered(), 0.02), (fw.Async(concurrency=40), 0.02)],
    ids=repr,
)
def test_a_cohort_or_tier_of_bad_clients_does_not_stop_the_healthy_ones(schedule, slowness):
    train, clock = clients([4] * 40), fw.Clock(durations="fixed", slowness=dict.fromkeys(range(10), slowness))
    for x, _ in train[:10]:
        x.fill_(float("nan"))
    with pytest.warns(fw.ClientWarning):
        result = fw.simulate(mlp(), train, method=fw.Method(schedule=schedule), rounds=5, clock=clock)
    assert result.clients["updates"].sum() >= 5
    assert {failure.client for failure in result.failures} == set(range(10))


def test_the_run_stops_once_clients_that_had_trained_well_all_diverge():
    class Explosive(fw.LocalSgd):
        def rate_at(self, version):
            return 1e12 if version >= 10 else 0.1

    method = fw.Method(schedule=fw.Delayed(cohort=10), local=Explosive())
    with pytest.raises(fw.TrainingError, match="round 11: every client failed"):
        fw.simulate(mlp(), clients([40] * 50), method=method)
