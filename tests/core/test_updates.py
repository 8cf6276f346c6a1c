import numpy as np
import pytest
import torch

import fedweave as fw
from fedweave.core.cores import use_cores
from support import assert_close


def test_weights_become_shares_and_rows_keep_their_order():
    updates = fw.Updates(torch.tensor([[1.0, 2.0], [3.0, 6.0]]), [10, 30])
    assert updates.weights.tolist() == [0.25, 0.75]
    assert updates.mean().tolist() == [2.5, 5.0]


@pytest.mark.parametrize(
    ("matrix", "kept"),
    [(np.ones((2, 3)), torch.float64), (torch.ones(2, 3), torch.float32), (torch.ones(2, 3).half(), torch.float32)],
)
def test_float64_stays_and_all_else_becomes_float32(matrix, kept):
    assert fw.Updates(matrix).matrix.dtype == fw.Craft()(fw.Updates(matrix))[0].dtype == kept


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": [1, -1]}, "not negative"),
        ({"weights": [0, 0]}, "not all zero"),
        ({"weights": [1, float("nan")]}, "finite"),
        ({"weights": [1, 2, 3]}, "each of 2 rows"),
        ({"groups": [slice(0, 2)]}, "cover all 3 columns"),
        ({"groups": [slice(0, 2), slice(1, 3)]}, "consecutive"),
        ({"scale": -1}, "scale"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        fw.Updates(torch.ones(2, 3), **arguments)


def test_grams_match_numpy_and_do_not_depend_on_the_cores():
    matrix, groups = torch.randn(7, 300_000), [slice(0, 5), slice(5, 300_000)]
    found = []
    for cores in (1, 3):
        with use_cores(cores):
            found.append(fw.Updates(matrix, groups=groups).grams())
    for one, three, group in zip(*found, groups, strict=True):
        block = matrix[:, group].double().numpy()
        np.testing.assert_allclose(one, block @ block.T, rtol=1e-11, atol=1e-9)
        assert np.array_equal(one, three)


def test_dropping_rows_keeps_the_columns_and_grams_in_step():
    matrix = torch.randn(3, 5, dtype=torch.float64)
    updates = fw.Updates(matrix, [1, 0, 3], losses=[7, 8, 9])
    updates.grams()
    kept = updates.without_weightless()
    assert (kept.clients.tolist(), kept.losses.tolist()) == ([0, 2], [7, 9])
    assert_close(kept.grams()[0], matrix[::2] @ matrix[::2].T)


def test_a_sum_does_not_pass_for_rows():
    updates = fw.Updates.from_sum(torch.tensor([8.0]), [1, 3], [1, 3])
    assert updates.mean().tolist() == [2.0]
    with pytest.raises(ValueError, match=r"Need\.ROWS"):
        fw.Craft()(updates)
    with pytest.raises(ValueError, match="other weights"):
        updates.replace(weights=[1, 1]).mean()
