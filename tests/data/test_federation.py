import numpy as np
import polars as pl
import pytest
import torch

import fedweave as fw
from support import assert_close


def joined(clients):
    return [torch.cat(part) for part in zip(*clients.values(), strict=True)]


def test_each_row_is_used_once_with_its_own_label():
    data = fw.split_clients(np.arange(1000), np.arange(1000) % 7 + 10, standardise=False)
    (x, y), (test_x, test_y) = joined(data.train), joined(data.test)
    rows = torch.cat([x, test_x]).flatten().long()
    assert sorted(rows.tolist()) == list(range(1000))
    assert [data.classes[label] for label in torch.cat([y, test_y])] == (rows % 7 + 10).tolist()


def test_clients_by_column_keep_their_names_and_rows():
    site = pl.Series(["oslo"] * 10 + ["bern"] * 2 + [" bern "] + ["rome"])
    data = fw.split_clients(np.arange(14), ["ill", "well"] * 7, client=site, standardise=False)
    assert {name: len(y) for name, (_, y) in data.train.items()} == {"bern": 2, "oslo": 8, "rome": 1}
    assert {name: len(y) for name, (_, y) in data.test.items()} == {"bern": 1, "oslo": 2}
    assert sorted(torch.cat([data.train["bern"][0], data.test["bern"][0]]).flatten().tolist()) == [10, 11, 12]


def test_scaling_is_fitted_on_training_rows_alone():
    random = np.random.default_rng(0)
    x = np.stack([1e9 + random.normal(size=100_000), random.exponential(size=100_000), np.full(100_000, 0.1)], 1)
    x[:3, 1] = np.nan, np.inf, -np.inf
    inputs, _ = joined(fw.split_clients(x, np.arange(100_000) % 2, test_share=0.5).train)
    finite = inputs[inputs.isfinite().all(1)].double()
    assert_close(finite[:, 1:].mean(0), [0, 0], 1e-6)
    assert_close(finite.std(0, correction=0), [1, 1, 0], 1e-4)


@pytest.mark.parametrize(
    ("stored", "shape"),
    [((5,), (5,)), ((6, 7), (1, 6, 7)), ((6, 7, 3), (3, 6, 7)), ((3, 6, 7), (3, 6, 7)), ((6, 7, 1), (1, 6, 7))],
)
def test_images_get_their_channels_first(stored, shape):
    x = np.random.default_rng(0).integers(256, size=(200, *stored), dtype=np.uint8)
    data = fw.split_clients(x, np.arange(200) % 2, standardise=False)
    expected = np.moveaxis(x, 3, 1) if stored[0] == 6 and len(stored) == 3 else x.reshape(200, *shape)
    assert data.shape == shape
    assert np.array_equal(data.preprocessing(x), expected)


def test_the_split_depends_on_the_seed_alone():
    first, again, other = (joined(fw.load_clients(seed=seed).train)[0] for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first[:50], other[:50])


def test_each_feature_of_a_sequence_has_its_own_scale():
    x = np.random.default_rng(0).normal(size=(200, 7, 3)) * [1, 1e3, 1e-3]
    inputs, _ = joined(fw.split_clients(x, np.arange(200) % 2, sequences=True).train)
    assert_close(inputs.flatten(0, 2).std(0, correction=0), [1, 1, 1])


def test_tokens_stay_whole_numbers():
    data = fw.split_clients(np.arange(600).reshape(200, 3) % 50, np.arange(200) % 2, sequences=True)
    assert (data.vocabulary, data.train[0][0].dtype) == (50, torch.int64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [0, 1, np.nan, 1]}, "y is missing in 1 of 4 rows, first at index 2"),
        ({"y": [0, 1, 0.5, 1], "task": "classification"}, "not a whole number"),
        ({"y": ["a", "", "b", "a"]}, "y is empty"),
        ({"y": [1, 1, 1, 1]}, "must have 2 to 100,000 classes"),
        ({"y": [0, 1, 0]}, "4 rows of features but 3 labels"),
        ({"y": np.ones((4, 2))}, "one-hot"),
        ({"x": ["a"] * 4}, "must be numbers"),
        ({"client": [1, 1, 2, 2], "partition": fw.Iid()}, "takes no partition"),
        ({"partition": fw.Iid(clients=5)}, "need 5 rows, but there are 4"),
        ({"y": [-1, 0, 1, 2]}, "unlabelled rows"),
        ({"x": np.ones(500), "y": np.arange(500)}, "no classes"),
        ({"client": [1, 2, 3, 4]}, "single row"),
        ({"partition": "iid"}, r"such as Iid\(\)"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        fw.split_clients(**{"x": np.ones((4, 2)), "y": [0, 1, 0, 1]} | arguments)
