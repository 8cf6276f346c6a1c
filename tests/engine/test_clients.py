import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import fedweave as fw
from support import assert_close, clients, flat, mlp

FORMS = {
    "numpy float64": lambda x, y: (x.double().numpy(), y.numpy().astype(np.uint8)),
    "lists": lambda x, y: [x.tolist(), y.tolist()],
    "column of float labels": lambda x, y: (x, y.float()[:, None]),
    "strided": lambda x, y: (x.T.contiguous().T, y),
    "reversed big-endian": lambda x, y: (x.flip(0).numpy().astype(">f4")[::-1], y),
    "needs gradients": lambda x, y: (x.clone().requires_grad_(), y),
    "list of samples": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "TensorDataset": TensorDataset,
    "Subset": lambda x, y: Subset(Subset(TensorDataset(x.flip(0), y.flip(0)), range(len(y))[::-1]), range(len(y))),
    "ConcatDataset": lambda x, y: ConcatDataset([TensorDataset(x[:2], y[:2]), TensorDataset(x[2:], y[2:])]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_model(form):
    model, train = mlp(), clients([5, 33])
    given = [FORMS[form](*pair) for pair in train]
    found, expected = (fw.simulate(model, data, data, method="fedavg", rounds=2) for data in (given, train))
    assert found.engine.path == ("general" if form == "ConcatDataset" else "compiled")
    assert_close(flat(found.model), flat(expected.model))
    assert found.history["accuracy"].to_list() == expected.history["accuracy"].to_list()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y + 3), r"has labels \[3, 4, 5\].*classes 0 to 2"),
        (lambda x, y: (x, y - 1), r"has labels \[-1\]"),
        (lambda x, y: (x, y + 0.5), "whole numbers"),
        (lambda x, y: (x[:, :5], y), r"shape \(5,\).*others.*shape \(6,\)"),
        (lambda x, y: (x, y[:-1]), "same number of rows"),
        (lambda x, y: (x, ["cat"] * len(y)), "must be numbers"),
        (lambda x, y: x, "expected a pair"),
        (lambda x, y: None, "expected a pair"),
        (lambda x, y: DataLoader(TensorDataset(x, y)), "expected a pair"),
        (lambda x, y: ConcatDataset([TensorDataset(x[:, :5], y)]), r"shape \(5,\)"),
    ],
)
@pytest.mark.parametrize("purpose", ["train", "test"])
def test_a_client_that_does_not_fit_is_named_before_training(engine, purpose, spoil, message):
    good = dict(zip(["bern", "oslo", "rome"], clients([30, 30, 30]), strict=True))
    data = {"train": good, "test": good, purpose: good | {"oslo": spoil(*good["oslo"])}}
    with pytest.raises(ValueError, match=rf"client oslo \({purpose} data\).*{message}"):
        fw.simulate(mlp(), **data, engine=engine)


def test_a_bad_label_that_a_dataset_computes_is_named_when_it_comes_up():
    [good, (x, y)] = clients([30, 20])
    y[-1] = 3
    with pytest.raises(fw.TrainingError, match=r"round 1, client 1 .*Target 3 is out of bounds"):
        fw.simulate(mlp(), [good, ConcatDataset([TensorDataset(x, y)])])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": []}, "no client has any train rows"),
        ({"train": clients([5])[0]}, "expected a pair"),
        ({"train": iter(clients([5]))}, "must be a list"),
        ({"train": clients([5], (7,))}, "the model fails on client 0"),
        ({"loss": torch.nn.MSELoss}, r"such as nn.MSELoss\(\)"),
        ({"loss": lambda output, y: output}, "one number"),
        ({"method": fw.Craft()}, "must be a Method"),
        ({"rounds": 0}, "rounds"),
        ({"seed": 2**63}, "seed"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        fw.simulate(mlp(), **{"train": clients([5])} | arguments)
