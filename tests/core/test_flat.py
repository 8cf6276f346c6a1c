import pytest
import torch
from torch import nn

from fedweave.core.flat import FlatView


def group_names(model):
    view = FlatView(model)
    return [
        [slot.name for slot in view.slots if group.start <= slot.span.start < group.stop]
        for group in view.layers.values()
    ]


def test_a_norm_joins_only_the_convolution_before_it_under_the_same_parent():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1, bias=False),
        nn.GroupNorm(1, 2),
        nn.Conv2d(2, 2, 1),
        nn.Sequential(nn.GroupNorm(1, 2)),
        nn.Linear(2, 2, bias=False),
        nn.LayerNorm(2),
    )
    assert group_names(model) == [
        ["0.weight", "1.weight", "1.bias"],
        ["2.weight", "2.bias"],
        ["3.0.weight", "3.0.bias"],
        ["4.weight"],
        ["5.weight", "5.bias"],
    ]


def test_tied_parameters_count_once_and_frozen_ones_not_at_all():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad = False
    assert group_names(model) == [["0.weight"], ["1.bias"]]
    assert FlatView(model).size == 12


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.ReLU(), "no trainable parameters"),
        (nn.LazyLinear(2), "no shape yet"),
        (nn.Linear, "instance of torch.nn.Module"),
        (nn.Linear(1, 1, device="meta"), "is on meta"),
        (nn.Linear(1, 1, dtype=torch.complex64), "complex"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ValueError, match=message):
        FlatView(model)
