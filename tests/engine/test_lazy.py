"""Populations that are built client by client."""

import weakref

import pytest
import torch
from torch.utils.data import ConcatDataset, TensorDataset

import fedweave as fw
from support import SCHEDULES, assert_close, clients, flat, mlp, python


def build(index):
    return clients([3 + index % 20], seed=index)[0]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_lazy_clients_give_the_result_of_a_list(engine, schedule):
    model, lazy = mlp(), fw.LazyClients(40, build)
    options = {"method": fw.Method(schedule=schedule), "rounds": 30, "engine": engine, "clock": fw.Clock(spread=1)}
    found, expected = (fw.simulate(model, data, data, eval_every=30, **options) for data in (lazy, list(lazy)))
    assert torch.equal(flat(found.model), flat(expected.model))
    assert found.history.drop("seconds").equals(expected.history.drop("seconds"))


def test_of_a_million_clients_only_those_in_use_are_built_and_none_is_kept():
    built = []

    class Population:
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            x, y = build(index)
            built.append(weakref.ref(x.untyped_storage()))
            return x, y

    alive, method = [], fw.Method(schedule=fw.Buffered(size=10, concurrency=1000))
    note = lambda _: alive.append(sum(each() is not None for each in built))  # noqa: E731
    result = fw.simulate(mlp(), Population(), method=method, rounds=50, on_round=note)
    assert len(built) == 32 + 500  # a sample is checked first
    assert 10 <= max(alive) <= 15
    assert result.clients["updates"].sum() == 500 < len(result.clients) + 1 <= 533


def test_a_large_lazy_test_population_is_sampled():
    result = fw.simulate(mlp(), clients([9]), fw.LazyClients(10**6, build), rounds=1)
    tested = result.clients.drop_nulls("accuracy")
    assert len(tested) == 1000
    x, y = build(tested["client"][-1])
    assert_close(tested["accuracy"][-1], (result.model(x).argmax(1) == y).float().mean())


def test_worker_processes_build_the_same_clients_from_global_generators(tmp_path):
    code = """
        import time, torch, fedweave as fw, support
        lazy, model = fw.LazyClients(500, lambda _: (torch.randn(9, 6), torch.randint(3, (9,)))), support.mlp()
        pause = lambda row: time.sleep(1 if row["round"] < 6 else 0)
        one, two = (
            fw.simulate(model, lazy, lazy, rounds=9, engine="general", workers=n, on_round=pause if n > 1 else None)
            for n in (1, 2)
        )
        print(torch.equal(support.flat(one.model), support.flat(two.model)))
    """
    assert python(code, tmp_path, PYTHONWARNINGS="error::UserWarning").strip() == "True"


def with_odd_client(odd):
    return fw.LazyClients(100, lambda index: odd() if index == 1 else build(index))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (lambda: clients([4], (5,))[0], r"rows have features float32 of shape \(5,\)"),
        (lambda: (torch.randn(2, 6), torch.tensor([0, 3])), r"has labels \[3\]"),
        (lambda: ConcatDataset([TensorDataset(*build(0))]), "is a Dataset"),
        (lambda: 1 / 0, "cannot be built: ZeroDivisionError"),
    ],
)
def test_a_client_that_does_not_fit_is_named_before_it_trains(engine, odd, message):
    with pytest.raises(fw.TrainingError, match=rf"client 1 \(train data\): {message}"):
        fw.simulate(mlp(), with_odd_client(odd), engine=engine)


@pytest.mark.parametrize("name", ["fednova", "craft"])
def test_an_empty_client_is_named_and_left_out(engine, name):
    data = with_odd_client(lambda: ([], []))
    with pytest.warns(fw.ClientWarning, match=r"left out client 1 \(no rows\)"):
        result = fw.simulate(mlp(), data, data, method=name, rounds=1, engine=engine)
    assert result.history["clients"][0] == len(result.clients.drop_nulls("accuracy")) == 99


def test_a_builder_draws_the_same_client_to_train_and_to_test():
    drawn = set()

    def random_client(index):
        x = torch.randn(4, 6)
        drawn.add(x.sum().item())
        return x, (x[:, 0] > 0).long()

    fw.simulate(mlp(), fw.LazyClients(3, random_client), fw.LazyClients(3, random_client), rounds=1)
    assert len(drawn) == 3


def test_a_population_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="the most is 100,000,000"):
        fw.simulate(mlp(), fw.LazyClients(10**12, build))
