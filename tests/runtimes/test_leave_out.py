import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedweave as fw
from support import assert_close, clients, flat, mlp


def domains():
    return dict(zip(("art", "photo", "sketch"), clients([60, 120, 90]), strict=True))


def sgd(lr):
    return fw.Method(local=fw.LocalSgd(lr=lr))


def test_each_domain_is_scored_whole_on_the_model_of_the_best_validation_round():
    data = domains()
    found = fw.leave_one_domain_out(mlp(), data, method=sgd(3), rounds=12)
    assert found.domains["domain"].to_list() == list(data)
    for row in found.domains.iter_rows(named=True):
        result, (x, y) = found.results[row["domain"]], data[row["domain"]]
        assert row["validation_accuracy"] == result.history["accuracy_pooled"].max()
        assert row["validation_loss"] == result.history["test_loss"][row["round"] - 1]
        assert row["accuracy"] == pytest.approx((result.model(x).argmax(1) == y).float().mean().item())
        sources = {name: len(y) for name, (_, y) in data.items() if name != row["domain"]}
        expected = [(name, rows * 0.9, rows * 0.1) for name, rows in sources.items()]
        assert result.clients.select("client", "train_rows", "test_rows").rows() == expected
    assert found.domains["round"].min() < 12
    assert found.accuracy == pytest.approx(np.mean(found.domains["accuracy"].to_list()))


def test_the_kept_model_is_the_one_that_a_run_of_that_length_ends_with():
    model, options = mlp(), {"method": sgd(3), "held_out": "art"}
    long = fw.leave_one_domain_out(model, domains(), rounds=20, **options).results["art"]
    short = fw.leave_one_domain_out(model, domains(), rounds=long.round, eval_every=long.round, **options).results[
        "art"
    ]
    assert long.round < 20 and torch.equal(flat(long.model), flat(short.model))


@pytest.mark.parametrize("name", ["fedomg", "fedga", "fedbn", "ditto", "fediir", "fedsr", "stablefdg"])
def test_nothing_about_the_held_out_domain_sways_the_choice(name):
    model, data = mlp(nn.BatchNorm1d(16)), domains()
    other = data | {"photo": (torch.randn(7, 6) * 50, torch.zeros(7).long())}
    options = {"method": [sgd(0.001), name], "held_out": ["photo"], "rounds": 6}
    first, second = (fw.leave_one_domain_out(model, each, **options) for each in (data, other))
    assert first.trials.equals(second.trials)
    assert first.domains["candidate"].to_list() == [name]
    assert torch.equal(*(flat(each.results["photo"].model) for each in (first, second)))
    assert first.domains["loss"][0] != second.domains["loss"][0]
    assert not first.results["photo"].personal


def test_a_candidate_that_diverges_is_passed_over_unless_all_do():
    options = {"held_out": [0], "rounds": 3}
    with pytest.warns(fw.ClientWarning, match="without domain 0, wild stopped early: round 1"):
        found = fw.leave_one_domain_out(
            mlp(), clients([30] * 3), method={"wild": sgd(1e9), "tame": sgd(0.1)}, **options
        )
    assert found.trials["round"].to_list()[0] is None and found.domains["candidate"][0] == "tame"
    with pytest.raises(fw.TrainingError, match="every client failed"):
        fw.leave_one_domain_out(mlp(), clients([30] * 3), method=sgd(1e9), **options)


def test_source_domains_keep_drifting():
    model, still = mlp(), clients([40] * 3)
    drifting = [fw.Drifting(x, y, -x, rate=40) for x, y in still]
    found = [fw.leave_one_domain_out(model, each, held_out=np.array([0]), rounds=9) for each in (still, drifting)]
    first, second = (each.results[0].history["train_loss"] for each in found)
    assert first[0] == second[0] and second[1] != first[1] and len(found[0].domains) == 1


def test_regression_on_data_sets_is_chosen_by_loss():
    class Computed(TensorDataset): ...

    data = [Computed(x, x.sum(1, keepdim=True)) for x, _ in clients([40] * 3)]
    found = fw.leave_one_domain_out(nn.Linear(6, 1), data, method=[sgd(1e-4), sgd(0.1)], loss=F.mse_loss, rounds=30)
    assert found.accuracy is None and set(found.domains["candidate"]) == {"method 1"}
    assert_close(found.domains["loss"].to_list(), [0, 0, 0], 1e-3)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (clients([9]), {}, "at least two"),
        (clients([9, 1, 9]), {}, "domain 1 needs at least two rows"),
        (domains(), {"held_out": ["skech"]}, "unknown domain 'skech'; the domains are art, photo, sketch"),
        (domains(), {"validation_share": 0}, "validation_share"),
        (domains(), {"held_out": []}, "is empty"),
        (domains(), {"eval_clients": 1}, "takes no eval_clients"),
        (domains(), {"clock": fw.Clock(slowness={1: 9})}, "shifts those indices"),
        (
            [*clients([9, 9]), (torch.ones(9, 6), torch.full((9,), 3))],
            {"held_out": [2], "on_round": pytest.fail},
            "client 2",
        ),
        (domains(), {"method": []}, "no method"),
        (domains(), {"round": 3}, "did you mean 'rounds'"),
        (clients([2] * 101), {}, "the most is 100"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(ValueError, match=message):
        fw.leave_one_domain_out(mlp(), data, **options)
