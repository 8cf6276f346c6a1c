"""The studies in experiments/, cut down to the embedded digits."""

import importlib
import math

import pytest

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
