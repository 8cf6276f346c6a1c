import pytest
import torch

import fedweave as fw
from fedweave.models.catalogue import MODELS
from support import clients, flat


# ResNet-18's count is the published one. The CIFAR ResNets' are those of the variant with projection shortcuts.
@pytest.mark.parametrize(
    ("name", "shape", "classes", "parameters"),
    [
        ("mlp", (1, 28, 28), 10, 199_210),
        ("lenet", (1, 28, 28), 10, 61_706),
        ("cnn", (3, 32, 32), 10, 797_962),
        ("resnet20", (3, 32, 32), 10, 272_474),
        ("resnet56", (3, 32, 32), 10, 855_770),
        ("resnet110", (3, 32, 32), 10, 1_730_714),
        ("resnet18", (3, 224, 224), 1000, 11_689_512),
    ],
)
def test_sizes(name, shape, classes, parameters):
    assert len(flat(fw.build_model(name, shape, classes))) == parameters


@pytest.mark.parametrize("name", [name for name in MODELS if name != "textcnn"])
def test_every_model_trains_on_the_compiled_path(name):
    model, train = fw.build_model(name, (3, 9, 12), 3), clients([1, 6], (3, 9, 12))
    result = fw.simulate(model, train, train, rounds=1, workers=1)
    assert result.engine.path == "compiled"
    assert not result.failures
    assert not torch.equal(flat(result.model), flat(model))


@pytest.mark.parametrize("name", ["lenet", "cnn", "resnet8"])
def test_images_of_any_size(name):
    for side in range(1, 40):
        assert fw.build_model(name, (2, side, 33), 5)(torch.zeros(2, 2, side, 33)).shape == (2, 5)


def test_the_lstm_learns_from_tokens():
    tokens = torch.randint(5, (600, 4))
    data = fw.split_clients(tokens, tokens[:, -2], partition=fw.Iid(clients=4), sequences=True)
    model = fw.build_model("lstm", data.shape, 5, vocabulary=data.vocabulary, hidden=32, layers=1)
    method = fw.Method(local=fw.LocalTorch(lr=0.01), rule=fw.Craft())
    assert fw.simulate(model, data.train, data.test, method=method, rounds=20, workers=1).history["accuracy"][-1] > 0.9


def test_starting_weights_depend_on_the_seed_alone():
    first, again, other = (flat(fw.build_model("mlp", (4,), 2, seed=seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(("name", "message"), [("lenett", "did you mean 'lenet'"), ("cnn", "needs images")])
def test_refusals(name, message):
    with pytest.raises(ValueError, match=message):
        fw.build_model(name, (13,), 2)
