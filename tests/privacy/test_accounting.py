import math

import dp_accounting
import pytest
from scipy.stats import norm

import fedweave as fw
from fedweave.privacy.accounting import tree_rho
from fedweave.privacy.plan import NoisePlan
from support import reference_cases


def test_the_reference_epsilons():
    for case in reference_cases("privacy.json"):
        z, noise = case["noise_multiplier"], "tree" if case["mechanism"] == "tree" else None
        cap, ratio = case.get("max_participations"), case.get("quantile_noise_multiplier", 0) / z
        privacy = fw.Privacy(noise_multiplier=z, clip=1, delta=case["delta"], noise=noise, max_participations=cap)
        releases = case.get("rounds") or case.get("flushes") or cap
        plan = NoisePlan.of(privacy, releases, 1000, 1, case.get("sampling_rate"), ratio or None)
        assert plan.accounting == case["mechanism"]
        assert plan.epsilon(releases, plan.cap) == pytest.approx(case["epsilon"], rel=1e-4), case["name"]


@pytest.mark.parametrize(("z", "turns"), [(0.8, 1), (2, 5), (30, 100)])
def test_capped_epsilon_is_above_the_exact_one_of_a_gaussian_and_near_it(z, turns):
    plan = NoisePlan.of(fw.Privacy(noise_multiplier=z, clip=1, delta=1e-6), 100, 10, turns, None, None)
    mu = math.sqrt(turns) / z

    def exact_delta(epsilon):  # Balle and Wang, arXiv 1805.06530
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    assert exact_delta(plan.epsilon(100, turns)) < 1e-6 < exact_delta(0.85 * plan.epsilon(100, turns))


def test_sampled_epsilon_is_the_accountants_own():
    event = dp_accounting.PoissonSampledDpEvent(0.03, dp_accounting.GaussianDpEvent(1.0))
    plan = NoisePlan.of(fw.Privacy(noise_multiplier=1, clip=1, delta=1e-5), 70, 10, 1, 0.03, None)
    assert plan.epsilon(70, 0) == pytest.approx(dp_accounting.rdp.RdpAccountant().compose(event, 70).get_epsilon(1e-5))


def test_the_trees_bound_covers_the_worst_turns_of_a_client():
    for flushes, turns in ((7, 3), (8, 3), (8, 8)):
        worst = 0
        for chosen in (each for each in range(1 << flushes) if each.bit_count() == turns):
            blocks = ((1 << level, first) for level in range(4) for first in range(0, flushes, 1 << level))
            counts = ((chosen >> at & (1 << size) - 1).bit_count() for size, at in blocks if at + size <= flushes)
            worst = max(worst, sum(count**2 for count in counts))
        assert worst / 2 <= tree_rho(1.0, turns, flushes) <= worst


@pytest.mark.parametrize("target", [0.05, 1, 50])
@pytest.mark.parametrize(("noise", "rate"), [(None, None), (None, 0.02), ("tree", None)])
def test_calibrated_noise_is_just_enough(target, noise, rate):
    plan = NoisePlan.of(fw.Privacy(epsilon=target, clip=1, delta=1e-5, noise=noise), 300, 1000, 4, rate, 3.0)
    assert 0.99 * target < plan.epsilon(300, 4) <= target


def test_a_delta_that_is_too_large_and_a_budget_that_one_round_exceeds():
    with pytest.warns(UserWarning, match="published outright"):
        NoisePlan.of(fw.Privacy(epsilon=1, clip=1, delta=0.01), 10, 100, 1, None, None)
    with pytest.raises(ValueError, match=r"already spends an epsilon of 4\.73"):
        NoisePlan.of(fw.Privacy(epsilon=1, noise_multiplier=1, clip=1, delta=1e-5), 10, 100, 1, None, None)
