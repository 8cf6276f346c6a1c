"""Any two parts either train together, or are refused with the reason as the method is built."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from support import SCHEDULES, built_in, clients, flat

ROOMY = [fw.Buffered(size=3, concurrency=5), fw.Tiers(cohort=3)]
ALL_SCHEDULES = [*ROOMY, *(each for each in SCHEDULES if each.kind not in ("buffered", "tiers"))]
RULES = [kind() for kind in built_in(fw.Rule)]
STAGES = [kind(iterations=3, warm_iterations=1) if kind is fw.Inversion else kind() for kind in built_in(fw.Stage)]


def plain_step(model, work):
    x, y = work.take(next(work.batches(None)))
    F.cross_entropy(model(x), y).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()


SETTINGS = {
    fw.LocalTorch: {"lr": 0.01},
    fw.LocalFunction: {"function": plain_step},
    fw.DpSgd: {"noise_multiplier": 0.1, "delta": 1e-5, "reproducible": True, "batch_size": "full"},
}
LOCALS = [kind(**SETTINGS.get(kind, {})) for kind in built_in(fw.LocalProgram)]
TRAIN = clients([20, 25, 30, 22, 19, 30])


def refusal(parts):
    """The reason that a user should get, written out here so that no refusal comes or goes unnoticed."""
    kinds = {part.kind for part in (*parts.get("stages", ()), *parts.values()) if not isinstance(part, list)}
    if kinds & {"superquantile", "fediir", "stablefdg"} and kinds & {"buffered", "async", "tiers", "delayed"}:
        return "questions a whole cohort.*use the schedule sync"
    if "inversion" in kinds and kinds & {
        "ditto",
        "fedbn",
        "scaffold",
        "fediir",
        "fedsr",
        "stablefdg",
        "fedsam",
        "torch",
        "function",
        "dp-sgd",
    }:
        return "inversion replays.*use the local program sgd"
    if kinds >= {"fedga", "dp-sgd"}:
        return "fedga reads exact losses"
    if kinds >= {"qfedavg", "function"}:
        return "set qfedavg's lipschitz"
    if kinds & {"median", "trimmed-mean"} and "async" in kinds:
        return "needs 3 updates in a step"
    if kinds & {"afl", "fedga"} and kinds & {"median", "trimmed-mean"}:
        return "only sets weights, which .* ignores"
    if kinds & {"afl", "fedga"} and "async" in kinds:
        return "takes one at a time"
    return None


def works_or_is_refused(**parts):
    if reason := refusal(parts):
        with pytest.raises(ValueError, match=reason):
            fw.Method(**parts)
        return
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
    options = {"rounds": 8, "workers": 1, "clock": fw.Clock(spread=0.3), "engine": "general"}
    result = fw.simulate(model, TRAIN, method=fw.Method(**parts), **options)
    assert flat(result.model).isfinite().all() and not result.failures
    if not parts.get("local", fw.LocalSgd()).defines("prepare"):
        x, y = map(torch.cat, zip(*TRAIN, strict=True))
        assert F.cross_entropy(result.model(x), y) < F.cross_entropy(model(x), y)


def named(value):
    return value.kind


@pytest.mark.parametrize(("rule", "schedule"), list(product(RULES, ALL_SCHEDULES)), ids=named)
def test_every_rule_under_every_schedule(rule, schedule):
    works_or_is_refused(rule=rule, schedule=schedule)


@pytest.mark.parametrize(("rule", "stage"), list(product(RULES, STAGES)), ids=named)
def test_every_rule_with_every_stage_under_every_schedule(rule, stage):
    for schedule in ALL_SCHEDULES:
        works_or_is_refused(rule=rule, stages=[stage], schedule=schedule)


@pytest.mark.parametrize("local", LOCALS, ids=named)
def test_every_local_program_with_every_other_part(local):
    for schedule in ALL_SCHEDULES:
        works_or_is_refused(local=local, schedule=schedule)
    for stage in STAGES:
        works_or_is_refused(local=local, stages=[stage])
    for rule in RULES:
        works_or_is_refused(local=local, rule=rule)


@pytest.mark.parametrize("first", STAGES, ids=named)
def test_every_stage_before_every_other(first):
    for second in STAGES:
        works_or_is_refused(stages=[first, second])


def test_the_schedules_above_are_all_there_are():
    assert {type(schedule) for schedule in ALL_SCHEDULES} == set(built_in(fw.Schedule))


def test_a_buffer_that_proves_too_small_for_a_median_is_refused_before_training():
    with pytest.raises(ValueError, match=r"median needs 3 updates in a step.*takes 2"):
        fw.simulate(nn.Linear(6, 3), TRAIN[:4], method=fw.Method(schedule=fw.Buffered(), rule=fw.Median()))


def test_a_median_of_two_says_that_it_is_their_mean():
    with pytest.warns(UserWarning, match="cannot outvote a bad one"):
        fw.simulate(nn.Linear(6, 3), TRAIN[:2], method="median", rounds=1)


def test_scaffold_does_not_pretend_to_hide_an_update():
    with pytest.raises(ValueError, match="gives the whole update away"):
        fw.Method(local=fw.Scaffold(), upload=fw.Sparsify())
