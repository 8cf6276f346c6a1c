import math

import numpy as np
import pytest

import fedweave as fw
from fedweave.privacy.quantile import Histogram


@pytest.mark.parametrize(("form", "bins"), [("tree", 2), ("tree", 32), ("flat", 32), ("flat", 7)])
@pytest.mark.parametrize("theta", [0.1, 0.5, 0.83, 1])
def test_without_noise_it_is_the_exact_rule_on_binned_losses(form, bins, theta):
    histogram, losses = Histogram(form, bins, 4.0), np.random.default_rng(0).gamma(2, 1, 60)
    cut = histogram.cut(sum(map(histogram.encode, losses)), theta * 60)
    binned = np.minimum(np.floor(bins * losses / 4), bins - 1)
    expected = fw.Superquantile(theta=theta).weigh(binned, np.full(60, 1 / 60))
    np.testing.assert_allclose([histogram.factor(loss, cut) / (theta * 60) for loss in losses], expected, atol=1e-12)


@pytest.mark.parametrize(("form", "length", "sensitivity"), [("tree", 62, math.sqrt(5)), ("flat", 32, 1)])
def test_no_loss_gives_a_vector_longer_than_the_sensitivity(form, length, sensitivity):
    histogram = Histogram(form, 32, 2.0)
    assert (histogram.length, histogram.sensitivity) == (length, sensitivity)
    for loss in (-3, 0, 0.77, 2, 1e308):
        assert np.linalg.norm(histogram.encode(loss)) == pytest.approx(sensitivity)
    for loss in (math.nan, math.inf):
        assert not histogram.encode(loss).any() and histogram.factor(loss, histogram.cut(np.zeros(length), 1)) == 0


def test_under_noise_a_tree_finds_the_tail_better_than_a_flat_histogram():
    random, errors = np.random.default_rng(0), {}
    for form in ("tree", "flat"):
        histogram, misses = Histogram(form, 64, 8.0), []
        for _ in range(200):
            losses = random.gamma(2, 1, 100)
            total = sum(map(histogram.encode, losses)) + random.normal(0, 3 * histogram.sensitivity, histogram.length)
            factors = [histogram.factor(loss, cut) for cut in [histogram.cut(total, 50)] for loss in losses]
            assert 0 <= min(factors) <= max(factors) <= 1
            misses.append(abs(np.mean(factors) - 0.5))
        errors[form] = np.mean(misses)
    assert errors["tree"] < errors["flat"] < 0.2
