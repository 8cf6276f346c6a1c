"""Leaving domains out, personal models and users' own parts, from the command line."""

import json
import textwrap
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import fedweave as fw
from fedweave.cli.app import app
from fedweave.runs.reading import read_experiment

DOMAINS = ["../up", "=SUM(1)", "[red]b"]
DATA = "--data d.npz --client domain"
PARTS = """
    import fedweave as fw
    from helper import HALF

    class Shrink(fw.Stage):
        Factor: float = HALF

        def __call__(self, updates, state=None):
            return updates.replace(scale=updates.scale * self.Factor), state

    class Plain(fw.Rule):
        def direction(self, updates, state):
            return updates.mean(), state

    class Steps(fw.LocalSgd):
        def objective(self, work, model, x, y):
            return work.loss(model(x), y)

    class Lazy(fw.Rule): ...
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits, domain = load_digits(), np.arange(600) % 3
    np.savez(
        "d.npz", x=digits.data[:600] + 3 * (domain == 2)[:, None], y=digits.target[:600], domain=domain, domains=DOMAINS
    )
    Path("own").mkdir()
    Path("own/parts.py").write_text(textwrap.dedent(PARTS))
    Path("own/helper.py").write_text("HALF = 0.5")


def fedweave(line, code=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def model_in(folder, personal=None):
    data, model = json.loads(Path(folder, "data.json").read_text()), fw.build_model("mlp", (64,), 10, hidden=[32])
    model.load_state_dict(
        load_file(f"{folder}/model.safetensors") | (load_file(f"{folder}/{personal}") if personal else {})
    )
    return model, fw.Preprocessing(**data["preprocessing"])


def weights(folder):
    return torch.cat([each.flatten() for each in load_file(f"{folder}/model.safetensors").values()])


def test_each_domain_is_left_out_and_settings_are_chosen_on_the_others():
    output = fedweave(f"run {DATA} --leave-out each --rounds 8 --out o --set leave_out.grid.method.local.lr=[1e-4,0.1]")
    domains, trials, stored = pl.read_csv("o/domains.csv"), pl.read_csv("o/trials.csv"), np.load("d.npz")
    assert domains["domain"].to_list() == ["../up", "'=SUM(1)", "[red]b"] and "[red]b" in output
    assert len(trials) == 6 and set(domains["candidate"]) == {"method.local.lr = 0.1"}
    assert {each.name for each in Path().iterdir()} == {"d.npz", "own", "o"}
    for at, row in enumerate(domains.iter_rows(named=True)):
        (model, preprocessing), unseen = model_in(f"o/{row['folder']}"), stored["domain"] == at
        predicted = model(preprocessing(stored["x"][unseen])).argmax(1).numpy()
        assert row["accuracy"] == pytest.approx((predicted == stored["y"][unseen]).mean())
        assert preprocessing.mean[0] == pytest.approx(0 if at == 2 else 1.5)  # the first pixel is always blank
        summary = json.loads(Path("o", row["folder"], "summary.json").read_text())
        assert (summary["round"], summary["accuracy_pooled"]) == (row["round"], row["validation_accuracy"])
    assert json.loads(Path("o/summary.json").read_text())["accuracy"] == pytest.approx(domains["accuracy"].mean())
    assert f"{domains['accuracy'].mean():.3f}" in output
    fedweave("run o/experiment.toml --out again")
    assert Path("again/domains.csv").read_text() == Path("o/domains.csv").read_text()
    fedweave("run o/trial-4/experiment.toml --out one")
    assert torch.equal(weights("one/trial-1"), weights("o/trial-4"))


def test_rotated_domains_by_angle_with_a_choice_of_method():
    fedweave(
        "run --set partition=rotated --leave-out 75 --rounds 3 --out o --set leave_out.grid.method=[fedavg,fedsam]"
    )
    assert pl.read_csv("o/trials.csv").select("domain", "candidate").rows() == [
        (75, "method = fedavg"),
        (75, "method = fedsam"),
    ]
    assert read_experiment(Path("o/trial-2/experiment.toml")).method.local == fw.FedSam()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--leave-out each", "leave_out needs domains"),
        (f"{DATA} --leave-out sketch", "unknown domain 'sketch'"),
        (f"{DATA} --leave-out each --set data.test_clients=0.5", "use one of the two"),
        (f"{DATA} --set leave_out.grid.seed=[1,2]", "not seed"),
        (f"{DATA} --set leave_out.grid.method.local.lr=0.1", "needs a list"),
        (f"{DATA} --set leave_out.grid.method.local.lr=[0.1,-1]", "method.local.lr should be greater than 0"),
        (f"{DATA} --set leave_out.grid.model=[mlp,lenet]", "needs images"),
        (f"{DATA} --leave-out each --set data.test_share=0.5", "set leave_out.validation_share instead"),
        (
            f"{DATA} --method fedavg --set leave_out.grid.method.rule.kappa=[1]",
            "leave_out.grid tries method.rule.kappa",
        ),
        ("--set partition=rotated --set partition.clients=3", "unknown setting 'partition.clients' for rotated"),
        (f"{DATA} --set augment=true", "needs float images"),
        ("--method superquantile --set method.schedule=buffered", "use the schedule sync"),
        ("--set method.rule=own/part.py:Plain", "there is no file"),
        ("--set method.rule=own/parts.py", "must name a file and a class"),
        ("--set method.rule=own/parts.py:Plane", "did you mean 'Plain'"),
        ("--set method.rule=own/parts.py:Shrink", "is no rule; it must be a subclass of fw.Rule"),
        ("--set method.rule=own/parts.py:Lazy", "must define direction"),
        ("--set method.rule=own/parts.py:Plain --set method.rule.a=1", "unknown setting"),
    ],
)
def test_refusals_leave_no_folder(options, message):
    assert message in fedweave(f"run {options} --out o", 2)
    assert not Path("o").exists()


@pytest.mark.parametrize(
    ("assignments", "grid"),
    [
        (["leave_out.grid.method=[fedavg]"], {"method": ["fedavg"], "method.local.lr": [1, 2]}),
        (["method.local.lr=3"], {}),
        (["leave_out.grid.method.local.lr=none"], {}),
        (["leave_out.grid=none"], {}),
    ],
)
def test_options_change_only_their_own_axis_of_a_grid(assignments, grid):
    Path("e.toml").write_text('partition = "rotated"\n[leave_out.grid]\nmethod.local.lr = [1, 2]')
    assert read_experiment(Path("e.toml"), {}, assignments).leave_out.grid == grid


def test_weights_count_from_the_files_folder_in_a_grid_too():
    model = 'partition = "rotated"\nmodel = {kind = "resnet18", weights = "a"}\n'
    Path("own/e.toml").write_text(model + 'leave_out.grid.model.weights = ["b", "ImageNet"]')
    experiment = read_experiment(Path("own/e.toml"))
    assert experiment.model.weights == str(Path("own/a").absolute())
    assert experiment.leave_out.grid == {"model.weights": [str(Path("own/b").absolute()), "ImageNet"]}


def test_the_option_may_be_repeated():
    fedweave("run --set partition=rotated --leave-out 15 --leave-out 0 --rounds 1 --out o")
    assert pl.read_csv("o/domains.csv")["domain"].to_list() == [15, 0]


def test_an_audit_says_plainly_what_it_cannot_replay():
    assert fedweave("audit --method ditto", 2).startswith("Error: inversion replays")


def test_an_error_in_a_users_file_is_named_with_its_line():
    Path("bad.py").write_text("\n\n1 / 0")
    assert "bad.py, line 3: ZeroDivisionError" in fedweave("run --set method.rule=bad.py:A", 2)


def test_own_parts_from_a_file_beside_the_experiment_and_again_from_the_run_folder(monkeypatch):
    text = 'rounds = 3\n[method]\nrule = "parts.py:Plain"\nlocal = "parts.py:Steps"\nstages = ["parts.py:Shrink"]'
    Path("own/e.toml").write_text(text)
    fedweave("run own/e.toml --set method.stages.Shrink.Factor=0.25 --out o")
    fedweave("run --rounds 3 --method fedavg --set method.server.lr=0.25 --out expected")
    torch.testing.assert_close(weights("o"), weights("expected"))
    monkeypatch.chdir("o")
    fedweave("run experiment.toml --out again")
    assert torch.equal(weights("again"), weights("."))


def test_an_own_part_cannot_replace_a_built_in_one():
    with pytest.raises(ValueError, match="'median' is built in"):

        class Mine(fw.Rule):
            kind = "median"


def test_personal_models_are_saved():
    assert "3 clients have a model of their own" in fedweave(f"run {DATA} --method ditto --rounds 5 --out o")
    test = fw.load_clients("d.npz", client="domain").test
    for (x, y), row in zip(test.values(), pl.read_csv("o/clients.csv").iter_rows(named=True), strict=True):
        loss = torch.nn.functional.cross_entropy(model_in("o", row["personal_model"])[0](x), y)
        assert loss.item() == pytest.approx(row["test_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("text", "preset", "expected"),
    [
        ('preset = "fedsam"\nlocal = {rho = 0.3, lr = 0.2}', "fedavg", fw.LocalSgd(lr=0.2)),
        ('preset = "fedsam"\nlocal = {rho = 0.3, lr = 0.2}', "fedsam-omg", fw.FedSam(rho=0.3, lr=0.2)),
        ('local = {kind = "torch", lr = 0.2, epochs = 2}', "ditto", fw.Ditto(epochs=2)),
        ('preset = "ditto"\nlocal = "sgd"', "ditto", fw.Ditto()),
        ('preset = "fedavg"\nlocal = {kind = "torch", lr = 0.2}', "fedomg", fw.LocalTorch(lr=0.2)),
    ],
)
def test_the_method_option_brings_the_local_program_that_it_stands_for(text, preset, expected):
    Path("e.toml").write_text(f"[method]\n{text}")
    assert read_experiment(Path("e.toml"), {"method.preset": preset}).method.local == expected
