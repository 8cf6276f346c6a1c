import json

import pytest
from typer.testing import CliRunner

import fedweave as fw
from fedweave.cli.app import app
from fedweave.methods.presets import PRESETS


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_learns_real_data_from_the_command_line_with_its_defaults(name, tmp_path):
    usual = 30 if fw.preset(name).local.defines("objective") else 100  # those take the slower engine path
    rounds = {"fedasync": 2000, "inversion": 40}.get(name, usual)  # a round of FedAsync is a single trip
    line = f"run --method {name} --rounds {rounds} --set eval_every={rounds} --set workers=1 --out {tmp_path}"
    assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    slow_on_skewed_labels = name in ("median", "config")
    assert json.loads((tmp_path / "summary.json").read_text())["accuracy"] > (0.5 if slow_on_skewed_labels else 0.8)


@pytest.mark.parametrize("name", PRESETS)
def test_a_method_is_the_same_after_being_written_out(name):
    assert fw.Method(**fw.preset(name).table()) == fw.preset(name)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fw.preset("fedavrg"), "did you mean 'fedavg'"),
        (lambda: fw.LocalSgd(learning_rate=1), "did you mean 'lr'"),
        (lambda: fw.LocalSgd(lr=0), "greater than 0"),
        (lambda: fw.LocalSgd(lr=float("nan")), "finite"),
        (lambda: fw.LocalSgd(epochs=True), "epochs cannot be true"),
        (lambda: fw.Sync(cohort=0), "greater than or equal to 1"),
        (lambda: fw.Craft(constraints="half"), "halfspace"),
        (lambda: fw.Method(rule=fw.Sync()), "Rule"),
        (lambda: fw.Method(privacy={"epsilon": 1}), "privacy"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
