import numpy as np
import pytest
import torch
from torch import nn

import fedweave as fw
from support import Forward, assert_close, clients, flat, full_batch, plain_fedavg

OFF = {"crop": 1, "flip": False, "jitter": 0, "hue": 0, "grey": 0}
IMAGES = (3, 8, 8)


def augmented(x, **settings):
    return fw.Augment(**OFF | settings)(x.clone(), np.random.default_rng(0))


def cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))


def test_with_all_off_nothing_changes_and_flips_are_exact_mirrors():
    x = torch.randn(200, 3, 5, 7)
    assert torch.equal(augmented(x), x)
    found = augmented(x, flip=True)
    same, mirrored = ((found - each).abs().amax((1, 2, 3)) < 1e-5 for each in (x, x.flip(3)))
    assert (same ^ mirrored).all() and 70 < mirrored.sum() < 130


def test_crops_keep_at_least_their_share_of_the_area():
    across, down = torch.meshgrid(*[torch.linspace(0, 1, 200)] * 2, indexing="xy")
    found = augmented(torch.stack([across, down]).expand(300, -1, -1, -1), crop=0.5)
    width, height = (found.amax((2, 3)) - found.amin((2, 3))).T
    assert 0.49 < (width * height).min() < 0.53 and (width * height).max() > 0.97
    assert 0.74 < (width / height).min() < 0.8 and 1.25 < (width / height).max() < 1.35


def test_turning_keeps_a_circle_round_in_an_oblong_image():
    down, across = torch.meshgrid(torch.arange(41.0) - 20, torch.arange(81.0) - 40, indexing="ij")
    blob = torch.exp(-(down**2 + across**2) / 50).expand(20, 1, -1, -1)
    assert_close(augmented(blob, rotate=180), blob, 0.02)
    assert (augmented(blob.roll(10, 3), rotate=180) - blob.roll(10, 3)).abs().max() > 0.5


def test_grey_is_the_luma_and_colour_changes_ignore_standardising():
    x = torch.rand(50, *IMAGES)
    x[0, :, 0, :2] = torch.tensor([0.0, 1.0])
    luma = torch.einsum("c,rchw->rhw", torch.tensor([0.299, 0.587, 0.114]), x)
    assert_close(augmented(x, grey=1), luma[:, None].expand_as(x), 1e-4)
    mean, deviation = torch.tensor([[0.5, 0.2, 0.7], [0.1, 0.3, 0.2]]).view(2, 3, 1, 1)
    found = augmented(x, jitter=0.4, hue=0.4)
    assert_close(augmented((x - mean) / deviation, jitter=0.4, hue=0.4) * deviation + mean, found, 1e-4)
    assert found.min() >= 0 and found.max() <= 1 and (found - x).abs().mean() > 0.05


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(label_smoothing=0.1)])
def test_training_sees_the_changed_rows_and_testing_does_not(engine, loss):
    model, train = cnn(), clients([150, 31], IMAGES)
    options = {"method": fw.Method(local=fw.LocalSgd(epochs=2)), "rounds": 2, "engine": engine, "loss": loss}
    changed = fw.simulate(model, train, train, augment=lambda x, random: x.neg_(), **options)
    expected = fw.simulate(model, [(-x, y) for x, y in train], train, **options)
    assert torch.equal(flat(changed.model), flat(expected.model))
    assert changed.history["test_loss"].equals(expected.history["test_loss"])


def test_both_paths_and_any_number_of_workers_draw_the_same_changes():
    model, train = cnn(), clients([150, 31, 40], IMAGES)
    first, *others = (
        flat(fw.simulate(model, train, method="fedsam", rounds=2, augment=fw.Augment(), **options).model)
        for options in ({"workers": 1, "engine": "compiled"}, {"workers": 2}, {"engine": "general"})
    )
    assert torch.equal(first, others[0])
    assert_close(first, others[1], 1e-4)


def test_every_epoch_draws_anew_but_a_batch_used_twice_is_the_same():
    seen = []
    model = Forward(lambda m, x: seen.append(x.sum().item()) or m.net(x), net=cnn())
    method = fw.Method(local=fw.FedSam(batch_size="full", epochs=2))
    fw.simulate(model, clients([9], IMAGES), method=method, rounds=1, augment=fw.Augment(), engine="general")
    assert seen[-4] == seen[-3] != seen[-2] == seen[-1]


def test_a_function_that_draws_from_torch_takes_the_general_path():
    model, train = cnn(), clients([9], IMAGES)
    result = fw.simulate(model, train, method=full_batch(), rounds=1, augment=lambda x, _: x + 0 * torch.randn_like(x))
    assert result.engine.path == "general"
    assert_close(flat(result.model), plain_fedavg(model, train))


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (fw.Augment(), r"needs float images.*not \(6,\)"),
        (lambda x, _: x[:, :3], "a tensor like its input"),
        (abs, "TypeError"),
    ],
)
def test_refusals(augment, message):
    with pytest.raises(ValueError, match=message):
        fw.simulate(nn.Linear(6, 3), clients([9]), augment=augment)
