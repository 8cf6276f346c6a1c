"""Whole clients that only test, and rotated domains."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fedweave as fw
from support import assert_close, clients, mlp

OWNERS = np.repeat(["Ann", "Bo", "Cy", "Di", "Ed"], [10, 20, 30, 3, 37])
X, Y = np.arange(100.0)[:, None], np.arange(100) % 2


def sizes(population):
    return {name: len(y) for name, (_, y) in population.items()}


def test_named_clients_only_test_and_have_no_part_in_the_scaling():
    data = fw.split_clients(X, Y, client=OWNERS, test_clients=["ed", "Di"])
    assert (sizes(data.train), sizes(data.test)) == ({"Ann": 10, "Bo": 20, "Cy": 30}, {"Di": 3, "Ed": 37})
    assert data.preprocessing.mean == pytest.approx([29.5])


def test_a_share_of_the_clients_is_drawn_by_the_seed_from_those_that_are_large_enough():
    splits = [fw.split_clients(X, Y, client=OWNERS, test_clients=0.5, min_rows=10, seed=seed) for seed in range(6)]
    for data in splits:
        assert len(data.test) == 2
        assert sizes(data.train) | sizes(data.test) == {"Ann": 10, "Bo": 20, "Cy": 30, "Ed": 37}
    assert len({tuple(data.test) for data in splits}) > 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_clients": "Al"}, "unknown test client 'Al'; the clients are Ann, Bo"),
        ({"test_clients": ["Ann", "Bo", "Cy", "Di", "Ed"]}, "none is left to train"),
        ({"test_clients": 1.0}, "less than 1"),
        ({"min_rows": 50}, "the largest client has 37 rows"),
        ({"standardise": "imagenet"}, "needs colour images of bytes"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        fw.split_clients(X, Y, client=OWNERS, **settings)


def test_the_history_has_error_percentiles_and_the_superquantile_of_the_loss():
    test = clients(range(5, 45, 2), seed=1)
    result = fw.simulate(mlp(), clients([30] * 4), test, rounds=2, tail=0.25)
    errors = np.array([(result.model(x).argmax(1) != y).float().mean().item() for x, y in test])
    losses = sorted(F.cross_entropy(result.model(x), y).item() for x, y in test)
    pooled = 1 - np.average(errors, weights=range(5, 45, 2))
    expected = [np.median(errors), np.quantile(errors, 0.9), np.mean(losses[-5:]), pooled]
    assert_close(
        result.history.select("error_p50", "error_p90", "test_loss_superquantile", "accuracy_pooled").row(-1), expected
    )


@pytest.mark.parametrize("shape", [(6, 6), (6, 6, 3), (3, 6, 6)])
def test_rotated_domains_hold_each_image_once_turned_by_their_angle(shape):
    x = np.random.default_rng(0).integers(256, size=(40, *shape), dtype=np.uint8)
    partition = fw.Rotated(angles=(0, 90, 180, -90))
    data = fw.split_clients(x, np.arange(40), partition=partition, test_share=0, standardise=False)
    upright = data.preprocessing(x)
    assert sorted(torch.cat([y for _, y in data.train.values()]).tolist()) == list(range(40))
    for angle, (images, y) in data.train.items():
        assert len(y) == 10 and torch.equal(images, upright[y].rot90(angle // 90, (2, 3)))


def test_rotation_needs_images_and_distinct_angles():
    with pytest.raises(ValueError, match="needs images"):
        fw.split_clients(X, Y, partition=fw.Rotated())
    with pytest.raises(ValueError, match="none may repeat"):
        fw.Rotated(angles=(0, 0))


def test_imagenets_scaling():
    x = np.zeros((4, 5, 5, 3), np.uint8) + np.array([255, 0, 51], np.uint8)
    found = fw.split_clients(x, Y[:4], client=[0] * 4, standardise="ImageNet").train[0][0][0, :, 0, 0]
    assert_close(found, [(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225])
