"""The studies in experiments/, cut down to the embedded digits, and the examples."""

import importlib
import math
import runpy

import pytest
from PIL import Image

from fedweave.runs.reading import read_experiment
from support import ROOT


@pytest.fixture
def study(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return importlib.import_module


def test_every_method_of_a_scenario_is_another_experiment_on_the_same_clients(study, tmp_path):
    for scenario in study("late_class")._scenarios(tmp_path).values():
        file, changes = ROOT / "experiments" / "late-class.toml", scenario.methods.values()
        runs = [read_experiment(file, scenario.settings | each) for each in changes]
        assert len(set(map(repr, runs))) == len(runs)
        assert len({repr((run.partition, run.model, run.drift, run.method.local)) for run in runs}) == 1


def test_trips_to_a_target_are_counted_for_every_method(study):
    buffering, settings = study("buffering"), {"data.path": "digits", "partition.clients": 50, "method.local.lr": 0.1}
    for method in buffering._GRIDS:
        trips = buffering._reach(method, 20, settings | {"target_accuracy": 0.3}, 2000)["trips"]
        assert (trips % 20, trips <= 2000) == (0, True)
        assert buffering._reach(method, 20, settings | {"target_accuracy": 1}, 40)["trips"] == math.inf


@pytest.mark.parametrize("file", sorted(ROOT.glob("experiments/*.toml")), ids=lambda file: file.name)
def test_every_experiment_file_is_valid(file):
    assert read_experiment(file).rounds > 1


def test_the_methods_on_writers_differ_in_all_but_their_data_and_local_training(study):
    runs = [read_experiment(ROOT / "experiments" / "writers.toml", each) for each in study("writers").METHODS.values()]
    assert len({repr(run.method) for run in runs}) == len(runs)
    assert len({repr((run.data, run.model, run.method.local)) for run in runs}) == 1


def test_the_toy_task_is_solved_with_all_domains_and_not_without_an_extreme_one(tmp_path):
    accuracies = runpy.run_path(str(ROOT / "examples" / "toy_task.py"))["main"](tmp_path / "toy.png")
    for (setting, _), accuracy in accuracies.items():
        assert accuracy > 0.99 if setting.startswith("All") else 0.6 < accuracy < 0.95
    assert len(Image.open(tmp_path / "toy.png").getcolors(10**6)) > 100
