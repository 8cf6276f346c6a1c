"""The general path's worker processes. They join late, so each test goes on until one has done work."""

import os
import time
import warnings

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fedweave as fw
from fedweave.engine.general.team import GeneralTeam
from fedweave.runtimes.settings import RunSettings
from fedweave.runtimes.setup import Setup
from fedweave.runtimes.simulator import Simulation
from support import Forward, Noisy, assert_close, clients, flat, full_batch, mlp, plain_fedavg, python


class Enough(Exception):
    pass


class Recorded(fw.LocalSgd):
    """Keeps, as the client's state, the round and process of each turn and a draw from torch's generator."""

    def __call__(self, work, state):
        super().__call__(work, None)
        return [*(state or []), (work.version, os.getpid(), torch.rand(1).item())]


def turns(simulation):
    return simulation._server.state.clients


def children(simulation):
    return [pid for history in turns(simulation).values() for _, pid, _ in history if pid != os.getpid()]


def run_until(simulation, done):
    deadline = time.monotonic() + 60

    def check(_):
        assert time.monotonic() < deadline
        if done():
            raise Enough
        time.sleep(0 if simulation.workers == 1 or children(simulation) else 0.1)

    with pytest.raises(Enough):
        simulation.run(check)


def simulation(rule, workers, rounds=10**6, loss=lambda output, y: F.cross_entropy(output, y)):
    torch.manual_seed(0)
    model, data = mlp(nn.BatchNorm1d(16), nn.Dropout()), [Noisy(*pair) for pair in clients(range(21, 45))]
    method = fw.Method(schedule=fw.Sync(cohort=12), local=Recorded(), rule=rule)
    return Simulation(Setup(model, data, data, loss=loss), method, RunSettings(rounds=rounds, workers=workers))


def assert_same_as_alone(together, rule):
    alone = simulation(rule, 1, len(together.history))
    alone.run()
    one, other = together.result(), alone.result()
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    assert one.history.drop("seconds").equals(other.history.drop("seconds"))
    for client, history in turns(alone).items():
        assert [turn[::2] for turn in turns(together)[client]] == [turn[::2] for turn in history]


@pytest.mark.parametrize(("rule", "workers"), [(fw.Mean(), 2), (fw.Craft(), 3)])
def test_weights_scores_and_client_state_do_not_depend_on_the_process(rule, workers):
    together = simulation(rule, workers)
    run_until(together, lambda: len(children(together)) > 20 and len(set(children(together))) == workers - 1)
    assert not any(map(psutil.pid_exists, children(together)))
    assert_same_as_alone(together, rule)


def test_a_worker_that_dies_costs_only_time():
    together, killed = simulation(fw.Mean(), 2), []

    def kill_and_go_on():
        if children(together) and not killed:
            psutil.Process(children(together)[0]).kill()
            killed.append(len(together.history))
        return killed and len(together.history) > killed[0] + 10

    with pytest.warns(UserWarning, match="a worker process is out.*it died"):
        run_until(together, kill_and_go_on)
    assert_same_as_alone(together, fw.Mean())


def test_workers_follow_a_loss_that_a_callback_changes():
    def annealed(workers, rounds, done):
        weight = [1.0]
        run = simulation(fw.Mean(), workers, rounds, lambda output, y: weight[0] * F.cross_entropy(output, y))

        def anneal():
            weight[0] = 1 + len(run.history) % 3
            return done(run)

        run_until(run, anneal)
        return run

    together = annealed(2, 10**6, lambda run: len(children(run)) > 20)
    alone = annealed(1, 10**6, lambda run: len(run.history) == len(together.history))
    assert torch.equal(flat(together.result().model), flat(alone.result().model))


def test_a_job_that_cannot_be_sent_runs_in_this_process():
    handle = (item for item in ())
    together = simulation(fw.Mean(), 2, 6, lambda output, y: handle and F.cross_entropy(output, y))
    with pytest.warns(UserWarning, match="fewer cores.*generator"):
        together.run(lambda _: time.sleep(0.1))
    assert_same_as_alone(together, fw.Mean())


def test_a_script_needs_no_main_guard(tmp_path):
    code = """
        import os, pathlib, time, torch, fedweave as fw, support
        print("started", flush=True)
        parent, mark = os.getpid(), pathlib.Path("child worked")

        class Net(torch.nn.Linear):
            def forward(self, x):
                if os.getpid() != parent:
                    mark.touch()
                return super().forward(x)

        class Enough(Exception): ...

        def check(row):
            if mark.exists():
                raise Enough
            time.sleep(0.1)

        try:
            fw.simulate(Net(6, 3), support.clients([60] * 30), rounds=900, workers=2, engine="general", on_round=check)
        except Enough:
            print("helped")
    """
    (tmp_path / "temporary").mkdir()
    assert python(code, tmp_path, TMPDIR=str(tmp_path / "temporary")).split() == ["started", "helped"]
    assert not list((tmp_path / "temporary").glob("fedweave*"))


def test_workers_run_the_code_that_was_imported_even_if_its_file_has_changed(tmp_path):
    code = """
        import pathlib, subprocess, sys
        from fedweave.engine.general.transfer import dumps

        pathlib.Path("mine.py").write_text("def factor(): return 1")
        import mine
        pathlib.Path("mine.py").write_text("def factor(): return 1000")
        child = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
        subprocess.run([sys.executable, "-c", child], input=dumps(mine.factor))
    """
    assert python(code, tmp_path).split() == ["1"]


def test_a_model_that_views_a_convolutions_output():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(2, 3, 3), nn.Linear(12, 3)

        def forward(self, x):
            return self.head(self.conv(x).view(-1, 12))

    model, train = Net(), clients([9, 30], (2, 4, 4))
    general, compiled = (fw.simulate(model, train, rounds=2, engine=path).model for path in ("general", "compiled"))
    torch.testing.assert_close(flat(general), flat(compiled))


@pytest.mark.parametrize(
    "name", ["superquantile", "ditto", "fedbn", "scaffold", "fedga", "fediir", "fedsr", "stablefdg"]
)
def test_answers_briefs_and_personal_models_do_not_depend_on_the_process(name, monkeypatch):
    def in_the_child(team, _, work):
        while not team.ready(1):
            assert not team._retired
            time.sleep(0.05)
        return run(team, 1, work)

    model, train, run = mlp(nn.BatchNorm1d(16)), clients([21, 8, 30, 12, 9]), GeneralTeam.run
    alone = fw.simulate(model, train, train, method=name, rounds=3, workers=1)
    monkeypatch.setattr(GeneralTeam, "run", in_the_child)
    with warnings.catch_warnings(action="error"):  # a child that failed would only warn
        in_child = fw.simulate(model, train, train, method=name, rounds=3, workers=1)
    assert torch.equal(flat(in_child.model), flat(alone.model))
    assert in_child.history.drop("seconds").equals(alone.history.drop("seconds"))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_layers_that_are_handed_to_onednn_train_as_in_a_plain_loop(monkeypatch):
    def layers(model, x):
        hidden = torch.addmm(
            model.shift,
            F.linear(x, model.first.weight, model.shift[:8].repeat_interleave(2)[::2]).relu_(),
            model.turned,
        )
        return checkpoint(model.last, hidden.unflatten(1, (2, 5)), use_reentrant=False).sum(1)

    monkeypatch.setattr("fedweave.engine.general.onednn._least_weights", lambda: 1)
    own = {"shift": nn.Parameter(torch.randn(10)), "turned": nn.Parameter(torch.randn(8, 10))}
    model, train = Forward(layers, first=nn.Linear(6, 8), last=nn.Linear(5, 3, bias=False), **own), clients([5, 40])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = fw.simulate(model, train, train, method=full_batch(epochs=2), rounds=1, workers=1, engine="general")
    assert any("_linear_pointwise" in event.name for event in profile.events())
    assert_close(flat(found.model), plain_fedavg(model, train, steps=2))
