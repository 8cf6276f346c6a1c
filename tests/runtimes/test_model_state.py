import copy

import pytest
import torch
from torch import nn

import fedweave as fw
from fedweave.methods.presets import PRESETS
from support import (
    Forward,
    Watch,
    assert_close,
    clients,
    flat,
    full_batch,
    mlp,
    path_for,
    plain_fedavg,
    python,
    synchronous,
)


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "fedga"])  # which trains on only some of the rows
@pytest.mark.parametrize("order", [1, -1])
def test_running_statistics_are_the_size_weighted_mean(name, order):
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Linear(6, 3))
    train = [(x - x.mean(0) + centre, y) for (x, y), centre in zip(clients([20, 60]), (0, 10), strict=True)]
    method = synchronous(name).model_copy(update={"local": full_batch().local})
    norm = fw.simulate(model, train[::order], method=method, rounds=2).model[0]
    assert_close(norm.running_mean, [7.5] * 6)
    assert_close(norm.running_var, 0.25 * train[0][0].var(0) + 0.75 * train[1][0].var(0))
    assert norm.num_batches_tracked == 0


def test_stale_running_statistics_are_averaged_rather_than_subtracted():
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Linear(6, 3))
    train, watch = [(x * 0.01, y) for x, y in clients([20, 60, 30])], Watch()
    method = fw.Method(schedule=fw.Buffered(size=2, concurrency=3), local=full_batch().local, stages=[watch])
    result = fw.simulate(model, train, method=method, rounds=2, clock=fw.Clock(durations="fixed"))
    assert result.history["staleness_max"].to_list() == [0, 1]
    last = [train[client][0] for client in watch.seen[-1].clients]
    assert_close(result.model[0].running_var * 1e4, sum(len(x) * x.var(0) for x in last) / sum(map(len, last)) * 1e4)


def test_a_batch_of_one_row_uses_the_running_statistics_and_leaves_them():
    model, train = mlp(nn.BatchNorm1d(16)), clients([1])
    model[1].running_mean.fill_(0.3)
    trained = fw.simulate(model, train, method="fedavg", rounds=1).model
    assert_close(flat(trained), plain_fedavg(copy.deepcopy(model).eval(), train))
    assert torch.equal(trained[1].running_mean, model[1].running_mean)


def awkward_model(dtype):
    layers = {name: nn.Linear(6, 6) for name in ("first", "tied", "frozen", "unused")}
    model = Forward(lambda m, x: m.head(m.frozen(m.tied(m.first(x).tanh()))), head=nn.Linear(6, 3), **layers)
    model.tied.weight = model.first.weight
    model.frozen.requires_grad_(False)
    model.register_buffer("count", torch.tensor(2**60 + 1))
    model.register_buffer("flags", torch.tensor([True, False]))
    model.register_buffer("mask", torch.tensor([0.1, -float("inf")]))
    return model.to(dtype)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(
    ("dtype", "engine"),
    [(torch.float32, "compiled"), (torch.float32, "general"), (torch.bfloat16, "auto"), (torch.float64, "auto")],
)
def test_types_ties_and_untouched_values_survive(name, dtype, engine):
    model, data = awkward_model(dtype), clients([7, 30, 11])
    trained = fw.simulate(model, data, data, method=name, rounds=3, engine=path_for(name, engine)).model
    if name.startswith("fedsr"):
        assert trained.head.encoder.weight.dtype == dtype
        del model.head, trained.head
    assert trained.tied.weight is trained.first.weight
    assert not trained.frozen.weight.requires_grad
    for (key, before), after in zip(model.state_dict().items(), trained.state_dict().values(), strict=True):
        assert (after.dtype, after.shape) == (before.dtype, before.shape)
        assert torch.equal(after, before) == (key.partition(".")[0] not in ("first", "tied", "head")), key


def test_tied_and_frozen_parameters_train_as_in_torch(engine):
    model, train = awkward_model(torch.float32), clients([7, 30])
    trained = fw.simulate(model, train, method=full_batch(epochs=3), rounds=2, engine=engine).model
    assert_close(flat(trained), plain_fedavg(model, train, 2, 3))


def test_only_adapters_are_copied_and_sent(engine):
    class Watch(fw.Stage):
        def __call__(self, updates, state=None):
            assert updates.matrix.shape == (2, 2 * (500 + 400))
            return updates, state

    addresses = []

    class Base(nn.Linear):
        def forward(self, x):
            addresses.append(self._parameters["weight"].untyped_storage().data_ptr() if engine == "general" else None)
            return super().forward(x)

    adapters = {"down": nn.Linear(500, 2, bias=False), "up": nn.Linear(2, 400, bias=False)}
    model = Forward(lambda m, x: m.base(x) + m.up(m.down(x)), base=Base(500, 400).requires_grad_(False), **adapters)
    train, method = clients([9, 9], (500,)), fw.Method(local=full_batch().local, stages=[Watch()])
    trained = fw.simulate(model, train, method=method, rounds=2, engine=engine).model
    assert set(addresses[3:]) <= {None, model.base.weight.data_ptr()}  # the first calls are the rehearsal
    assert_close(flat(trained), plain_fedavg(model, train, 2))


@pytest.mark.parametrize(
    ("engine", "rule", "cohort", "rounds"),
    [
        ("compiled", "mean", 10, 200),
        *((path, *case) for path in ("compiled", "general") for case in (("mean", 200, 2), ("craft", 10, 20))),
    ],
)
def test_memory_is_flat_over_rounds_and_for_a_mean_over_cohorts(engine, rule, cohort, rounds, tmp_path):
    code = f"""
        import psutil, torch, fedweave as fw, support
        model = torch.nn.Sequential(torch.nn.Linear(1000, 1500), torch.nn.Linear(1500, 3))
        train, peaks = support.clients([1] * 200, (1000,)), []
        for cohort, rounds in ((10, 4), ({cohort}, {rounds})):
            used = []
            method = fw.Method(schedule=fw.Sync(cohort=cohort), local=fw.LocalSgd(lr=1e-4), rule={rule!r})
            note = lambda _: used.append(psutil.Process().memory_info().rss)
            fw.simulate(model, train, method=method, rounds=rounds, engine={engine!r}, workers=1, on_round=note)
            peaks.append(max(used))
        print(peaks[1] - peaks[0])
    """
    model_bytes = 6e6
    # By default glibc keeps freed blocks of this size in its heap, whose gaps vary by many models from run to run.
    assert int(python(code, tmp_path, MALLOC_MMAP_THRESHOLD_="131072")) < 8 * model_bytes
