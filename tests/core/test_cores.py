import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedweave.core.cores import TreeSum, use_cores


@given(st.integers(1, 20).flatmap(lambda count: st.permutations(range(count))))
def test_a_tree_sum_is_the_same_in_any_order(order):
    terms = np.random.default_rng(0).normal(size=(len(order), 50)).astype(np.float32)
    shuffled, in_order = TreeSum(len(order)), TreeSum(len(order))
    for at, index in enumerate(order):
        shuffled.add(index, terms[index].copy())
        in_order.add(at, terms[at].copy())
    assert np.array_equal(shuffled.total, in_order.total)
    np.testing.assert_allclose(shuffled.total, terms.sum(0), atol=1e-5)


def test_an_error_on_any_lane_comes_back_and_the_thread_count_is_restored():
    before = torch.get_num_threads()
    with pytest.raises(ZeroDivisionError), use_cores(3) as cores:
        cores.share(lambda lane, item: 1 / (item - 50), range(100))
    assert torch.get_num_threads() == before
