import pytest

import fedweave as fw
from fedweave.methods.presets import PRESETS
from support import clients, mlp

DP = {"epsilon": 4, "clip": 0.1, "delta": 1e-5}
MODES = {"secure": {"secure": True}, "central": DP, "distributed": DP | {"secure": True}}
TRAIN = clients([9] * 8)
PRIVATE = "fedavg fedavgm fedadam fedadagrad fedyogi fedprox fedsam fedsr fedbuff superquantile".split()  # noqa: SIM905


def private(name, mode):
    return fw.Method(**dict(fw.preset(name)) | {"privacy": fw.Privacy(**MODES[mode])})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_runs_or_is_refused_as_it_is_built(name, mode):
    if name in PRIVATE or (mode == "secure" and name in ("ditto", "fedbn")):
        result = fw.simulate(mlp(), TRAIN, method=private(name, mode), rounds=2, engine="general", workers=1)
        assert result.round == 2 and (result.epsilon is None) == (mode == "secure")
    else:
        with pytest.raises(
            ValueError, match=r"which privacy \((differential privacy|secure aggregation).*\) rules out; \w"
        ):
            private(name, mode)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("craft", "rule craft reads single updates.*secure aggregation.*run craft between clusters.*dp-sgd"),
        ("fedomg", "rule omg reads single updates.*secure aggregation.*run omg between clusters"),
        ("inversion", "stage inversion reads single updates.*secure aggregation.*use the stage staleness-weights"),
        ("fedasync", "schedule async.*use sync or buffered"),
        ("scaffold", "scaffold uploads more than its update"),
    ],
)
def test_a_refusal_names_both_parts_and_the_alternative(name, message):
    with pytest.raises(ValueError, match=message):
        private(name, "secure")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs an epsilon or a noise_multiplier, or secure"),
        ({"epsilon": 1, "delta": 1e-5}, "needs clip"),
        ({"secure": True, "delta": 1e-5}, "delta does not apply without an epsilon"),
        (DP | {"noise": "distributed"}, "set secure = true"),
        (DP | {"key_holders": 5}, "key_holders does not apply without secure"),
        ({"secure": True, "threshold": 2}, "over half of the 4 key holders"),
        ({"secure": True, "key_holders": 8}, "less than or equal to 7"),
    ],
)
def test_settings_that_would_not_do_what_they_say(settings, message):
    with pytest.raises(ValueError, match=message):
        fw.Privacy(**settings)


class Telling(fw.LocalSgd):
    def __call__(self, work, state):
        work.extra = work.save(work.weights)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({"schedule": fw.Buffered(divisor="weights")}, {}, 'use divisor = "size"'),
        ({"stages": [fw.Clip()]}, {}, "privacy's own clip"),
        ({"stages": [fw.Superquantile(boundary="filter")]}, {}, "filters on exact losses"),
        ({"stages": [fw.Superquantile(theta=0.25)]}, {}, "zeros hide nobody"),
        ({"stages": [fw.Superquantile()]}, {"loss": lambda out, y: out.mean()}, "set its loss_bound"),
        ({"schedule": fw.Buffered(size=2)}, {}, "needs 3 clients, and a buffer has only 2"),
        ({"local": fw.DpSgd(epsilon=1, delta=1e-5)}, {}, "use one of the two"),
        ({"local": Telling()}, {}, "uploads work.extra"),
        ({}, {"early_stopping": fw.EarlyStopping()}, "early_stopping picks the model"),
        ({}, {"target_accuracy": 0.5}, "target_accuracy ends the run"),
        ({}, {"clock": fw.Clock(late=fw.Late(label=1))}, "depend on clients' labels"),
    ],
)
def test_other_ways_for_data_to_reach_the_server(parts, options, message):
    with pytest.raises((ValueError, fw.TrainingError), match=message):
        method = fw.Method(**parts, privacy=fw.Privacy(**MODES["distributed"]))
        fw.simulate(mlp(), TRAIN, TRAIN, method=method, rounds=1, **options)


def test_data_that_was_scaled_by_its_own_statistics_is_refused():
    data, method = fw.load_clients("digits"), private("fedavg", "central")
    for train in (data, data.train):
        with pytest.raises(ValueError, match=r"fitted to the clients' rows.*private=True"):
            fw.simulate(fw.model_for(data), train, method=method)
    for data in (fw.load_clients("digits", private=True), fw.load_clients("digits", public=0.1)):
        assert fw.simulate(fw.model_for(data), data, method=method, rounds=1).epsilon <= 4
