import pytest
import torch

import fedweave as fw
from support import assert_close


def steps(optimizer, directions):
    weights, state = torch.zeros_like(directions[0]), None
    for direction in directions:
        weights, state = optimizer(weights, direction, state)
    return weights


# After directions 2 and 0.1, m is 0.2 and then 0.19.
@pytest.mark.parametrize(
    ("optimizer", "first_v", "second_v"),
    [(fw.ServerAdagrad, 4, 4.01), (fw.ServerAdam, 0.04, 0.0397), (fw.ServerYogi, 0.04, 0.0399)],
)
def test_adaptive_steps_by_hand(optimizer, first_v, second_v):
    found = steps(optimizer(lr=0.5), torch.tensor([[2.0], [0.1]], dtype=torch.float64))
    assert_close(found, [-0.5 * (0.2 / (first_v**0.5 + 1e-3) + 0.19 / (second_v**0.5 + 1e-3))], 1e-12)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fw.ServerSgd(lr=0.3, momentum=0.9), lambda p: torch.optim.SGD(p, 0.3, 0.9)),
        (fw.ServerTorch(optimizer="AdamW", lr=0.1), lambda p: torch.optim.AdamW(p, 0.1)),
        (
            fw.ServerTorch(optimizer=torch.optim.RMSprop, lr=0.1, options={"momentum": 0.5}),
            lambda p: torch.optim.RMSprop(p, 0.1, momentum=0.5),
        ),
    ],
)
def test_against_torch(ours, theirs):
    directions, expected = torch.randn(5, 4), torch.zeros(4)
    optimizer = theirs([expected])
    for direction in directions:
        expected.grad = direction.clone()
        optimizer.step()
    assert_close(steps(ours, directions), expected)


@pytest.mark.parametrize("kind", ["sgd", "adam", "adagrad", "yogi", "torch"])
def test_weights_and_state_are_never_changed_in_place(kind):
    optimizer, direction = fw.ServerOptimizer.model_validate(kind), torch.randn(3)
    weights, state = optimizer(torch.ones(3), direction, None)
    assert torch.equal(optimizer(weights, direction, state)[0], optimizer(weights, direction, state)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamm"}, "did you mean 'adam'"),
        ({"options": {"betaz": 1}}, "does not take"),
        ({"optimizer": "lbfgs"}, "cannot step"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        fw.ServerTorch(**settings)
