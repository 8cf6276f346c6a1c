import stat
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.core import memory
from fedweave.core.files import claimed
from fedweave.methods.presets import PRESETS
from fedweave.runtimes.checkpoint import FILE
from fedweave.runtimes.settings import RunSettings
from fedweave.runtimes.setup import Setup
from fedweave.runtimes.simulator import Simulation
from support import SCHEDULES, Forward, Noisy, assert_same_result, clients, mlp

TRAIN, TEST = clients([9, 14, 25, 31, 12, 40]), clients([6] * 6, seed=1)
CLOCK = fw.Clock(spread=0.7, dropout=0.15)


class Cut(Exception):
    pass


def in_pieces(folder, model, train=TRAIN, rounds=6, **options):
    """A run that is cut off in every second round, after the checkpoint of the round before."""
    for cut in range(2, rounds + 1, 2):

        def on_round(row, cut=cut):
            if row["round"] == cut:
                raise Cut

        with pytest.raises(Cut):
            fw.simulate(
                model, train, TEST, rounds=rounds, checkpoint=folder, checkpoint_every=1, on_round=on_round, **options
            )
    redone = []
    result = fw.simulate(model, train, TEST, rounds=rounds, checkpoint=folder, on_round=redone.append, **options)
    assert [row["round"] for row in redone] == [rounds]
    return result


def check(folder, model, train=TRAIN, rounds=6, **options):
    unbroken = fw.simulate(model, train, TEST, rounds=rounds, **options)
    assert_same_result(in_pieces(folder, model, train, rounds, **options), unbroken)
    return unbroken


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_resumes_bit_for_bit(name, tmp_path):
    method = fw.preset(name)
    if isinstance(method.schedule, fw.Sync):
        method = method.model_copy(update={"schedule": fw.Sync(cohort=4)})
    model = mlp(nn.BatchNorm1d(16)) if name == "fedbn" else mlp(nn.Dropout(0.2))
    check(tmp_path, mlp() if name == "inversion" else model, method=method, clock=CLOCK, workers=1)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda each: each.kind)
@pytest.mark.parametrize(
    "parts",
    [
        {
            "local": fw.Ditto(),
            "rule": fw.Craft(),
            "server": fw.ServerTorch(),
            "upload": fw.Sparsify(share=0.5, noise=0.1),
        },
        {"local": fw.Scaffold(), "stages": [fw.WPred()], "server": fw.ServerYogi()},
        {"stages": [fw.Inversion(iterations=3, warm_iterations=2, uniqueness=True, switch_back=True)]},
    ],
    ids=["personal", "variates", "inversion"],
)
def test_every_schedule_resumes_with_stateful_parts(schedule, parts, engine, tmp_path):
    model = mlp(nn.BatchNorm1d(16)) if engine == "general" and "local" in parts else mlp()
    method = fw.Method(schedule=schedule, **parts)
    check(tmp_path, model, rounds=8, method=method, clock=CLOCK, engine=engine, measure_conflict=True, workers=1)


def test_failures_drift_sparse_evaluation_and_early_stopping_resume(tmp_path):
    train = [fw.Drifting(x, y, -x, 2) for x, y in TRAIN]
    train[2] = fw.Drifting(TRAIN[2][0] * torch.nan, TRAIN[2][1], TRAIN[2][0], 0)
    stopping = fw.EarlyStopping(patience=20, min_gain=0.5)
    with pytest.warns(fw.ClientWarning):
        result = check(tmp_path, mlp(), train, 8, method="ditto", eval_every=3, early_stopping=stopping, metrics="auc")
    assert result.failures and result.round == 3


def test_a_finished_run_is_extended_as_if_it_had_been_longer(tmp_path):
    model, options = mlp(), {"method": "fedbuff", "clock": CLOCK}
    fw.simulate(model, TRAIN, TEST, rounds=3, checkpoint=tmp_path, **options)
    with pytest.warns(UserWarning, match="began with other weights"):
        extended = fw.simulate(mlp(), TRAIN, TEST, rounds=7, checkpoint=tmp_path, workers=1, **options)
    assert_same_result(extended, fw.simulate(model, TRAIN, TEST, rounds=7, **options))
    with pytest.raises(ValueError, match="already at round 7"):
        fw.simulate(model, TRAIN, TEST, rounds=5, checkpoint=tmp_path, **options)


def test_a_callbacks_stop_lasts_and_a_former_last_round_does_not_become_the_best(tmp_path):
    call = {"model": mlp(), "train": TRAIN, "on_round": lambda row: row["round"] == 3 and row.stop()}
    assert [fw.simulate(**call, rounds=rounds, checkpoint=tmp_path / "a").round for rounds in (9, 9, 10)] == [3, 3, 10]
    call = {"model": mlp(), "train": TRAIN, "eval_every": 5, "early_stopping": fw.EarlyStopping(min_gain=9)}
    assert [fw.simulate(**call, rounds=rounds, checkpoint=tmp_path / "b").round for rounds in (4, 30)] == [4, 5]


@pytest.mark.parametrize(
    "form",
    [list, lambda pairs: [Noisy(*pair) for pair in pairs], lambda pairs: fw.LazyClients(6, pairs.__getitem__)],
    ids=["tensors", "datasets", "lazy"],
)
def test_changed_data_is_refused(form, tmp_path):
    check(tmp_path, mlp(), form(TRAIN), 2, workers=1)
    changed = [(x.clone(), y) for x, y in TRAIN]
    changed[3][0][17, 2] += 1e-3
    before = (tmp_path / FILE).read_bytes()
    with pytest.raises(ValueError, match="the data has changed"):
        fw.simulate(mlp(), form(changed), TEST, checkpoint=tmp_path)
    assert (tmp_path / FILE).read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, r"seed has changed \(it was 0\)"),
        ({"method": "fedavg"}, "method has changed"),
        ({"engine": "general"}, "engine path has changed"),
        ({"model": mlp(nn.ReLU())}, "model has changed"),
        ({"test": TEST[::-1]}, "data has changed"),
        ({"metrics": "auc"}, "metrics has changed"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "loss has changed"),
        ({"loss": partial(F.multi_margin_loss, p=2)}, "loss has changed"),
        ({"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 50, 1]))}, "loss has changed"),
        ({"model": mlp(nn.Dropout(0.9))}, "model has changed"),
        ({"train": [fw.Drifting(x, y, -x, 20) for x, y in TRAIN]}, "data has changed"),
        ({"augment": lambda x, random: x + 1}, "augmentation has changed"),
    ],
)
def test_another_run_is_refused(change, message, tmp_path):
    call = {"model": mlp(nn.Dropout(0)), "train": [fw.Drifting(x, y, -x, 0) for x, y in TRAIN], "test": TEST}
    call |= {"loss": nn.CrossEntropyLoss(torch.ones(3)), "rounds": 2, "checkpoint": tmp_path}
    fw.simulate(**call)
    with pytest.raises(ValueError, match=message):
        fw.simulate(**call | change)


def test_a_checkpoint_is_private_locked_and_not_trusted_when_damaged(tmp_path):
    call = {"model": mlp(), "train": TRAIN, "rounds": 2, "checkpoint": tmp_path}
    fw.simulate(**call)
    assert sys.platform == "win32" or stat.S_IMODE((tmp_path / FILE).stat().st_mode) == 0o600
    with claimed(tmp_path), pytest.raises(ValueError, match="in use by another process"):
        fw.simulate(**call)
    whole = (tmp_path / FILE).read_bytes()
    weights = fw.load_state(whole)["runs"][0].server.model.weights.numpy().tobytes()
    for damaged in (whole[:-9], whole.replace(weights, bytes(len(weights)))):
        (tmp_path / FILE).write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            fw.simulate(**call)


@dataclass
class Unmarked:
    steps: int


class Counting(fw.Stage):
    def __call__(self, updates, state=None):
        return updates, Unmarked(state.steps + 1 if state else 0)


def test_a_state_that_cannot_be_stored_costs_the_checkpoints_but_not_the_run(tmp_path):
    with pytest.warns(UserWarning, match="no checkpoints are written.*Unmarked.*storable"):
        result = fw.simulate(mlp(), TRAIN, method=fw.Method(stages=[Counting()]), rounds=3, checkpoint=tmp_path)
    assert result.round == 3 and not (tmp_path / FILE).exists()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (fw.Method(rule=fw.Craft(), schedule=fw.Sync(cohort=10**6)), r"4,000\.0 GB of it is for the 1,000,000 updates"),
        (
            fw.Method(local=fw.Ditto(), schedule=fw.Sync(cohort=10**6)),
            r"4,000\.0 GB of it is for the states of 1,000,000",
        ),
        (fw.Method(schedule=fw.Async(concurrency=500_000)), r"2,000\.0 GB of it is for 500,000 versions"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_figure(method, message):
    many = fw.LazyClients(10**6, lambda _: (torch.ones(2, 1000), torch.zeros(2)))
    with pytest.raises(ValueError, match=f"this run needs .* GB of memory, and this machine has .*{message}"):
        fw.simulate(nn.Linear(1000, 1000, bias=False), many, method=method, rounds=10**6, engine="general")


def test_a_batch_that_cannot_fit_is_refused():
    model = nn.Sequential(nn.Linear(1, 10**6), nn.Tanh(), nn.Linear(10**6, 2))
    with pytest.raises(ValueError, match="for a batch of 1,000,000 rows"):
        rows = torch.ones(10**6, 1), torch.zeros(10**6)
        fw.simulate(model, [rows], method=fw.Method(local=fw.LocalSgd(batch_size="full")), engine="general")


def test_weights_that_autograd_keeps_are_not_counted_for_every_row():
    model = Forward(lambda own, x: own.inner(x) @ own.table, inner=nn.Linear(1, 4000))
    model.register_buffer("table", torch.zeros(4000, 4000), persistent=False)
    method = fw.Method(local=fw.LocalSgd(batch_size="full"))
    rows = torch.ones(10**5, 1), torch.zeros(10**5)  # for which a table each would take 6,400 GB
    assert Simulation(Setup(model, [rows]), method, RunSettings(engine="general")).history == []


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    for name, content in {"own": f"3:cpu:/\n{line}\n", file: "1234\n", "memory.max": "max\n"}.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    assert memory.memory_limit() == 1234
