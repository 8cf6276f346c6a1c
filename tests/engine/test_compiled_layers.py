"""Layers that the random models of test_compiled.py never reach, each against plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.core.flat import FlatView
from fedweave.engine.compiled.check import errors_against_autograd
from fedweave.engine.compiled.layers.direct import Window
from fedweave.engine.compiled.layers.winograd import best_tiling
from fedweave.engine.compiled.plan import Layout, Plan
from fedweave.engine.compiled.trace import trace
from support import (
    Forward,
    assert_close,
    assert_same_result,
    clients,
    flat,
    full_batch,
    mlp,
    plain_fedavg,
    with_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

LENGTH, TOKENS = 7, 20


def texts(sizes):
    xs = [torch.randint(TOKENS, (size, LENGTH)) for size in sizes]
    return [(x.index_fill(1, torch.tensor(0), 1), x[:, -1] % 3) for x in xs]


def reader(function, **layers):
    return Forward(
        lambda m, x: m.head(function(m, x)), words=nn.Embedding(TOKENS, 16, 0), head=nn.Linear(16, 3), **layers
    )


def encoder(dropout, **options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout, **options), 2)


def masked(model, x):
    mask = nn.Transformer.generate_square_subsequent_mask(LENGTH).isinf()
    return model.inner(model.words(x) + model.places(torch.arange(LENGTH)), mask, x == 0).mean(1)


def attending(model, x, dropout):
    q, k, v = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in model.inner(model.words(x)).chunk(3, 2))
    allowed = (x > 15)[:, None, None]  # for some rows, nothing
    return F.scaled_dot_product_attention(q, k, v, allowed, dropout * model.training).sum(2).flatten(1)


SEQUENCES = {
    "lstm": lambda p: reader(lambda m, x: m.inner(m.words(x))[0][:, -1], inner=nn.LSTM(16, 16, 2, True, True, p)),
    "lstm's cell, time first": lambda p: reader(
        lambda m, x: torch.cat([*m.inner(m.words(x.T))[1][1][-2:]], 1), inner=nn.LSTM(16, 8, 2, False, False, p, True)
    ),
    "gru": lambda p: reader(lambda m, x: m.inner(m.words(x))[1][-1], inner=nn.GRU(16, 16, 2, True, True, p)),
    "transformer with a class token": lambda p: reader(
        lambda m, x: m.inner(torch.cat([m.first.expand(len(x), 1, -1), m.words(x) + m.places[:, :LENGTH]], 1))[:, 0],
        inner=encoder(p, batch_first=True, activation="gelu"),
        first=nn.Parameter(torch.randn(1, 1, 16)),
        places=nn.Parameter(torch.randn(1, 9, 16)),
    ),
    "transformer, time first": lambda p: reader(lambda m, x: m.inner(m.words(x.T))[-1], inner=encoder(p)),
    "transformer with masks": lambda p: reader(
        masked, inner=encoder(p, batch_first=True, norm_first=True), places=nn.Embedding(9, 16)
    ),
    "attention": lambda p: reader(lambda m, x: attending(m, x, p), inner=nn.Linear(16, 48)),
}


def image_model(*layers, shape):
    body = nn.Sequential(*layers, nn.Flatten())
    return body.append(nn.Linear(body(torch.zeros(2, *shape)).shape[1], 3))


def assert_trains_as_torch_does(model, train, tolerance=1e-4):
    result = fw.simulate(model, train, train[:1], method=full_batch(epochs=2), rounds=1, engine="compiled")
    expected, (x, y) = plain_fedavg(model, train, steps=2), train[0]
    assert (flat(result.model) - expected).norm() <= tolerance * (
        flat(model) - expected
    ).norm() + 3e-7 * expected.norm()
    assert_close(result.history["test_loss"][0], F.cross_entropy(result.model.eval()(x), y).item(), 1e-4)


@pytest.mark.parametrize("name", SEQUENCES)
def test_models_of_sequences(name):
    assert_trains_as_torch_does(SEQUENCES[name](0.0), texts([9, 70]))


@pytest.mark.parametrize("name", SEQUENCES)
def test_dropout_inside_them_matches_autograd_under_the_same_masks(name):
    model = SEQUENCES[name](0.3)
    plan = Plan(trace(model, (LENGTH,), tokens=True), Layout.of(model, FlatView(model)), training=True)
    assert plan.masks
    assert max(errors_against_autograd(plan, model)) < 1e-4


@pytest.mark.parametrize("shifts", [False, True])
def test_a_loss_on_every_token(shifts):
    """The last client has only padding, and the second takes several passes."""

    def loss(output, y):
        return F.cross_entropy((output[:, :-1] if shifts else output).mT, y[:, int(shifts) :]).nan_to_num()

    inner = nn.LSTM(16, 16, batch_first=True)
    model = Forward(
        lambda m, x: m.head(m.inner(m.words(x))[0]),
        inner=inner,
        words=nn.Embedding(TOKENS, 16),
        head=nn.Linear(16, TOKENS),
    )
    train = [(x, (x if shifts else x % 3).masked_fill(x > 15, -100)) for x, _ in texts([9, 300, 2])]
    train[2][1][:] = -100
    ours, torchs = (
        fw.simulate(model, train, method=full_batch(), rounds=1, engine=path) for path in ("compiled", "general")
    )
    assert_close(flat(ours.model), plain_fedavg(model, train, loss=loss))
    assert_close(ours.history["train_loss"][0], torchs.history["train_loss"][0])


def test_a_batch_that_is_merged_with_its_positions():
    def merged(model, x):
        lines = model.words(x).view(-1, 16)
        hidden = F.dropout(torch.addmm(model.shift, lines, model.turned) ** 2, model.rate, model.training)
        return (model.norm(hidden @ model.back + lines).relu_() * model.shift[:1].sum()).view(len(x), -1, 16).mean(1)

    weights = {name: nn.Parameter(torch.randn(shape) / 4) for name, shape in (("turned", (16, 5)), ("back", (5, 16)))}
    model = reader(merged, norm=nn.LayerNorm(16), shift=nn.Parameter(torch.rand(5), False), rate=0.0, **weights)
    assert_trains_as_torch_does(model, texts([9, 70]))
    model.rate = 0.3
    plan = Plan(trace(model, (LENGTH,), tokens=True), Layout.of(model, FlatView(model)), training=True)
    assert max(errors_against_autograd(plan, model)) < 1e-4


@pytest.mark.parametrize("adapts", [False, True])
def test_hugging_faces_gpt2(adapts):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=TOKENS, n_positions=9, n_embd=24, n_layer=2, n_head=2, **still)
    )
    if adapts:
        adapters = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
        model = peft.get_peft_model(model, adapters)
    train = [(x, x) for x, _ in texts([9, 45])]
    ours, torchs = (
        fw.simulate(model, train, train, method="fedavg", rounds=2, engine=path) for path in ("compiled", "general")
    )
    assert flat(ours.model).dist(flat(torchs.model)) < 1e-3 * flat(model).dist(flat(torchs.model))
    assert_close(*(each.history.select("train_loss", "test_loss", "accuracy").to_numpy() for each in (ours, torchs)))


def test_a_token_outside_the_embedding_names_its_client():
    train = texts([9, 5])
    train[1][0][2, 3] = TOKENS
    with pytest.raises(fw.TrainingError, match=r"client 1 .*IndexError"):
        fw.simulate(SEQUENCES["gru"](0.0), train, rounds=1)


@pytest.mark.parametrize(
    ("kernel", "padding", "sides", "pooled"), [(3, 1, (11, 14), False), (3, 0, (10, 6), True), (5, 1, (12, 11), True)]
)
def test_convolutions_with_fewer_multiplications(kernel, padding, sides, pooled):
    window = Window((kernel, kernel), (1, 1), ((padding, padding),) * 2, (1, 1))
    assert best_tiling(window, tuple(side + 2 * padding - kernel + 1 for side in sides), 32, 48, 64)
    layers = nn.Conv2d(2, 32, 1), nn.Conv2d(32, 48, kernel, padding=padding), *[nn.MaxPool2d(2)] * pooled, nn.Tanh()
    assert_trains_as_torch_does(image_model(*layers, shape=(2, *sides)), clients([3, 70], (2, *sides)), 1e-3)


@pytest.mark.parametrize("features", [192, 205, 400])
def test_wide_layers_skip_the_rows_that_a_relu_stops(features):
    model = nn.Sequential(nn.Linear(features, 21), nn.ReLU(), nn.Linear(21, 3))
    assert_trains_as_torch_does(model, clients([1, 9, 70], (features,)))


def test_many_filters_on_few_pixels():
    model = image_model(nn.Conv2d(2, 9, 1), nn.Conv2d(9, 128, 3, 2, 1), nn.Tanh(), shape=(2, 4, 3))
    assert_trains_as_torch_does(model, clients([3, 70], (2, 4, 3)))


@pytest.mark.parametrize(
    "layer",
    [
        nn.PReLU(4),
        nn.ConvTranspose2d(4, 3, 2, 2),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.InstanceNorm2d(4, affine=True),
        Forward(lambda _, x: x.max(2).values),
        Forward(lambda _, x: torch.where(x > 0, x, x / 4)),
        Forward(lambda _, x: x.clamp_(-0.3, 0.4)),
        Forward(lambda _, x: F.pad(x, (1, 0), value=2.0)),
    ],
    ids=["prelu", "transposed", "upsample", "instance", "max", "where", "in place", "pad"],
)
def test_unusual_layers_among_kernels(layer):
    model = image_model(nn.Conv2d(2, 4, 3), layer, nn.Tanh(), shape=(2, 6, 5))
    assert_trains_as_torch_does(model, clients([3, 70], (2, 6, 5)))


@pytest.mark.parametrize("method", ["fedavg", "fedbn", "ditto", "fedsam"])
@pytest.mark.parametrize("batch", [20, "full"])
def test_batch_norm_and_its_statistics_are_the_general_paths(method, batch):
    """The second client's last batch has one row, and the third outgrows the first plan."""
    norms = nn.BatchNorm2d(5, momentum=0.3), nn.SiLU(), nn.Flatten(), nn.Linear(60, 6), nn.BatchNorm1d(6), nn.Tanh()
    model, train = image_model(nn.Conv2d(2, 5, 3), *norms, shape=(2, 6, 5)), clients([7, 41, 150], (2, 6, 5))
    preset = fw.preset(method)
    preset = preset.model_copy(update={"local": preset.local.model_copy(update={"batch_size": batch})})
    ours, torchs = (
        fw.simulate(model, train, train, method=preset, rounds=2, engine=path) for path in ("compiled", "general")
    )
    torch.testing.assert_close(ours.model.state_dict(), torchs.model.state_dict(), rtol=1e-4, atol=1e-4)
    assert_close(ours.history["test_loss"].to_list(), torchs.history["test_loss"].to_list(), 1e-4)


def test_a_buffer_that_a_checkpoint_brings_replaces_the_models_own(tmp_path):
    model, train = Forward(lambda m, x: m.inner(x * m.mask), inner=mlp()), clients([9, 30])
    model.register_buffer("mask", torch.randn(6))
    options = {"method": "fedavg", "engine": "compiled"}
    fw.simulate(model, train, train, rounds=1, checkpoint=tmp_path, **options)
    rebuilt = copy.deepcopy(model)
    rebuilt.mask.normal_()
    resumed = fw.simulate(rebuilt, train, train, rounds=2, checkpoint=tmp_path, **options)
    assert_same_result(resumed, fw.simulate(model, train, train, rounds=2, **options))


def test_cores_that_share_one_client_change_no_bit(monkeypatch):
    monkeypatch.setattr("fedweave.engine.compiled.team._WORTH_SHARING", 0)
    monkeypatch.setattr("fedweave.engine.compiled.assembly._SHARED_VALUES", 1)
    layers = (
        nn.Conv2d(2, 32, 3),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 48, 3),
        nn.Conv2d(48, 8, 3, 2),
        nn.Dropout(),
    )
    images = image_model(*layers, nn.MaxPool2d(2), shape=(2, 16, 16)), clients([300], (2, 16, 16))
    for model, train in (
        images,
        *((SEQUENCES[name](0.2), texts([300])) for name in ("lstm", "transformer with a class token")),
    ):
        assert_same_result(
            *(fw.simulate(model, train, train, rounds=2, workers=count, engine="compiled") for count in (1, 3))
        )


def test_a_blank_patch_opens_no_relu():
    layers = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
    model = image_model(*layers, shape=(1, 12, 12))
    for layer in layers[::2]:
        nn.init.zeros_(layer.bias)
    train = [((x > 2).float(), y) for x, y in clients([21], (1, 12, 12))]
    found = fw.simulate(model, train, method=full_batch(), rounds=1, engine="compiled").model
    expected = with_weights(model, plain_fedavg(model, train))
    assert found[2].bias.dist(expected[2].bias) < 0.02 * expected[2].bias.norm()


def test_many_small_parts_of_a_step_are_not_rounded_away():
    parts = {"words": nn.Embedding(4, 16), "places": nn.Parameter(torch.randn(50, 16)), "norm": nn.LayerNorm(16)}
    model = Forward(lambda m, x: m.head(m.norm(m.words(x) + m.places).tanh().mean(1)), head=nn.Linear(16, 3), **parts)
    train = [(torch.randint(4, (200, 50)), torch.randint(3, (200,)))]
    method, wide = fw.Method(local=fw.LocalSgd(lr=0.003, batch_size=200)), copy.deepcopy(model).double()
    exact, torchs, ours = (
        fw.simulate(own, train, method=method, rounds=1, engine=path).model.state_dict()
        for own, path in ((wide, "general"), (model, "general"), (model, "compiled"))
    )
    assert all(
        ours[name].dist(exact[name]) < 1.5 * torchs[name].dist(exact[name])
        for name in ("words.weight", "places", "norm.weight")
    )


def test_zero_over_almost_zero():
    def shares(model, x):
        scores = model.inner(x).exp() * x[:, :1].relu()
        return scores / (scores.sum(1, keepdim=True) + 1e-20)

    assert_trains_as_torch_does(Forward(shares, inner=nn.Linear(6, 3)), clients([30]))
