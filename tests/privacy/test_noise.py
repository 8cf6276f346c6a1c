import numpy as np
import pytest
from scipy import stats

from fedweave.privacy.contribution import clipping_factors
from fedweave.privacy.entropy import Stream
from fedweave.privacy.tree import Tree


def test_the_stream_is_chacha20s_in_any_pieces():
    whole, first, rest, stream = *(np.zeros(size, "<u4") for size in (200_003, 3, 200_000)), Stream(bytes(32))
    Stream(bytes(32)).add_to(whole)
    stream.add_to(first)
    stream.add_to(rest)
    assert whole[:2].tolist() == [0xADE0B876, 0x903DF1A0]  # RFC 8439, A.1
    assert np.array_equal(whole, np.concatenate([first, rest]))


def test_only_a_seed_makes_a_stream_repeat():
    draws = [Stream.fresh(*given).uniform(4).tolist() for given in ((), (), (1, "a"), (1, "b"), (2, "a"), (1, "a"))]
    assert len(set(map(tuple, draws))) == 5 and draws[2] == draws[5]


def test_normal_draws_are_normal_and_independent():
    values = Stream.fresh(0).normal(400_001, 3.0)
    assert stats.kstest(values / 3, "norm").pvalue > 0.01 and abs(values).max() > 12
    for lag in (1, 1 << 14, 1 << 15):  # the two halves of a block share their radii
        assert abs(np.corrcoef(values[lag:] ** 2, values[:-lag] ** 2)[0, 1]) < 0.01


@pytest.mark.parametrize("sigma", [0.7, 4.0, 11.5])
def test_discrete_draws_have_the_discrete_gaussians_chances(sigma):
    values, reach = Stream.fresh(1).discrete_gaussian(400_000, sigma), int(3.5 * sigma)
    support = np.arange(-20 * reach, 20 * reach + 1)
    chances = np.bincount(support.clip(-reach, reach) + reach, np.exp(-(support**2) / (2 * sigma**2)))
    counts = np.bincount(values.clip(-reach, reach) + reach)
    assert stats.chisquare(counts, chances / chances.sum() * len(values)).pvalue > 0.001


def test_discrete_draws_of_a_wide_noise_fill_the_low_bits():
    values = Stream.fresh(2).discrete_gaussian(200_000, 3e7)
    assert stats.kstest(values / 3e7, "norm").pvalue > 0.01
    assert stats.chisquare(np.bincount(values & 63)).pvalue > 0.001


def test_tree_noise_adds_up_to_the_blocks_of_the_binary_expansion():
    tree, total, draws = Tree(), np.zeros(14), np.eye(14)  # the block that ends at flush t is draw t
    expected = {1: [1], 2: [2], 3: [2, 3], 4: [4], 6: [4, 6], 7: [4, 6, 7], 8: [8], 13: [8, 12, 13]}
    for flush in range(1, 14):
        total += tree.step(draws[flush])
        assert len(tree.blocks) == flush.bit_count()
        if flush in expected:
            assert np.array_equal(total, draws[expected[flush]].sum(0))


@pytest.mark.parametrize("size", [5, 1024, 300_001])
def test_clipping_never_leaves_a_row_too_long(size):
    rows = np.random.default_rng(0).random((6, size), np.float32) * np.float32([[1e-5], [1], [1e9], [1e30], [1], [0]])
    rows[4, 2] = np.nan
    factors = clipping_factors(rows, 0.5)
    lengths = np.linalg.norm((rows * factors[:, None].astype(np.float32)).astype(np.float64), axis=1)
    assert factors[0] == 1 and (lengths[1:3] > 0.4999).all() and lengths.max() <= 0.5 and not lengths[3:].any()
