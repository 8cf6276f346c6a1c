"""The stacked path against the general one: on the CPU, and on a GPU where there is one."""

import copy
import random
import threading
from importlib.metadata import distributions
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.core import device_linalg
from fedweave.engine.stacked import worker
from fedweave.engine.stacked.convolution import convolve
from fedweave.methods.presets import PRESETS
from support import fedweave, python

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a CUDA device")
SIZES = 23, 1, 9, 61, 20, 5, 0, 21
pytestmark = pytest.mark.filterwarnings("ignore::fedweave.core.errors.ClientWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def clients(shape=(6,), real=False):
    draw = torch.Generator().manual_seed(0)
    inputs = [torch.randn(size, *shape, generator=draw) for size in SIZES]
    return [(x, x.flatten(1)[:, :3].sin() if real else x.flatten(1)[:, :3].argmax(1)) for x in inputs]


def dense(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def convolutional(norm):
    layers = nn.Conv2d(2, 4, 3, 2, 1, bias=False), norm, nn.Tanh(), nn.Conv2d(4, 4, 2, groups=2), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3))


class Untidy(nn.Module):
    """A frozen layer, a layer that runs twice, one that never does, and a constant buffer."""

    def __init__(self):
        super().__init__()
        self.frozen, self.twice, self.unused = nn.Linear(6, 3).requires_grad_(False), nn.Linear(3, 3), nn.Linear(2, 2)
        self.register_buffer("shift", torch.arange(3.0))

    def forward(self, x):
        return self.twice(self.twice(self.frozen(x) + self.shift).tanh()) * torch.tensor([1, 2, 1], device=x.device)


class Forward(nn.Linear):
    def __init__(self, function):
        super().__init__(6, 3)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def agree(device, model, data, path="stacked", tolerance=2e-5, **settings):
    settings = {"method": "fedavg", "rounds": 2, "workers": 1} | settings
    expected = fw.simulate(model, data, data, engine="general", **settings)
    found = fw.simulate(model, data, data, device=device, engine="stacked" if device == "cpu" else "auto", **settings)
    assert path in (None, found.engine.path), found.engine.reason
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), atol=tolerance, rtol=tolerance)
    for column in {"train_loss", "test_loss", "accuracy", "accuracy_class_1", "auc"} & {*expected.history.columns}:
        np.testing.assert_allclose(found.history[column], expected.history[column], rtol=50 * tolerance)
    assert found.failures == expected.failures
    return found


def test_a_round_is_plain_pytorch_whatever_the_flags(device, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = True
    model, data = dense(), [pair for pair in clients() if len(pair[1])]
    method = fw.Method(local=fw.LocalSgd(lr=0.3, batch_size="full"), rule=fw.Mean())
    found = fw.simulate(model, data, method=method, rounds=1, device=device, engine="stacked").model
    F.cross_entropy(model(torch.cat([x for x, _ in data])), torch.cat([y for _, y in data])).backward()
    torch.testing.assert_close([*found.parameters()], [each - 0.3 * each.grad for each in model.parameters()])
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    "preset", ["fedprox", "craft", "ditto", "scaffold", "fedsam", "fedga", "superquantile", "fedbuff", "fedbn"]
)
def test_presets_agree_with_batch_norm(device, preset):
    agree(device, dense(nn.BatchNorm1d(8)), clients(), method=preset)


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), nn.BatchNorm2d(4)], ids=["group", "batch"])
def test_convolutions_agree(device, norm):
    agree(device, convolutional(norm), clients((2, 6, 6)), metrics=["auc"])


@pytest.mark.parametrize(
    "parts",
    [
        {"local": fw.LocalSgd(momentum=0.5, weight_decay=0.1, epochs=2, batch_size=7, scale_short_batches=True)},
        {"local": fw.LocalTorch(optimizer="sgd", lr=0.1, proximal=0.1)},
        {"upload": fw.Sparsify(share=0.5, noise=0.1), "rule": fw.Median()},
        {"privacy": fw.Privacy(clip=0.1, noise_multiplier=0.1, delta=1e-5, reproducible=True)},
    ],
    ids=["momentum", "torch", "upload", "privacy"],
)
def test_parts_agree_in_chunks(device, parts, monkeypatch):
    monkeypatch.setattr(worker, "_MOST_CLIENTS", 3)
    agree(device, Untidy(), clients(), method=fw.Method(**{"rule": fw.Mean()} | parts))


@pytest.mark.parametrize(
    ("loss", "real"),
    [
        ("mse", True),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2])), False),
        (nn.CrossEntropyLoss(ignore_index=1), False),
        (lambda output, y: (output - y).square().sum().sqrt(), True),
    ],
    ids=["mse", "weighted", "ignoring", "no mean"],
)
def test_losses_never_see_padding(device, loss, real):
    agree(device, dense(), clients(real=real), loss=loss)


def test_an_embeddings_padding_row_stays(device):
    model = nn.Sequential(nn.Embedding(4, 5, padding_idx=0), nn.Flatten(), nn.Linear(30, 3))
    found = agree(device, model, [(x.abs().long().clamp(max=3), y) for x, y in clients()])
    assert not found.model[0].weight[0].any()


def test_all_clients_are_scored_in_one_pass(device):
    model, passes = dense(), []
    model.register_forward_hook(lambda module, _, output: None if module.training else passes.append(len(output)))
    fw.simulate(model, clients(), clients(), rounds=1, device=device, engine="stacked")
    assert passes[-1] == sum(SIZES)


def test_rows_that_are_made_as_needed_agree(device):
    data = clients()
    agree(device, dense(), data, augment=lambda x, random: x + float(random.normal()))
    agree(device, dense(), fw.LazyClients(len(data), data.__getitem__))


@pytest.mark.parametrize("preset", ["fedavg", "craft"])
def test_a_bad_client_spoils_no_other(device, preset):
    data = clients()
    data[0][0][:] = torch.nan  # the first rows are also what idle clients are given
    assert {failure.client for failure in agree(device, dense(), data, method=preset).failures} == {0}


def test_a_program_that_fails_is_named_and_leaves_no_thread(device):
    class Failing(fw.FedSam):
        kind = "failing"

        def __call__(self, work, state):
            super().__call__(work, state)
            return 1 / (work.client - 2)

    before = threading.active_count()
    with pytest.raises(fw.TrainingError, match=r"client 2 .*ZeroDivisionError"):
        fw.simulate(dense(), clients(), method=fw.Method(local=Failing()), device=device, engine="stacked")
    assert threading.active_count() <= before


def test_a_run_repeats_resumes_and_leaves_the_caller_be(device, tmp_path):
    def state():
        own = [torch.cuda.get_rng_state().tolist()] if device == "cuda" else []
        flags = torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic
        return torch.get_rng_state().tolist(), *own, *flags, [each.tolist() for each in model.parameters()]

    model, data = dense(nn.Dropout(0.3)), clients()
    before, settings = state(), {"method": "ditto-craft", "device": device, "engine": "stacked"}
    whole = fw.simulate(model, data, data, rounds=3, **settings)
    for rounds in (1, 3):
        resumed = fw.simulate(model, data, data, rounds=rounds, checkpoint=tmp_path, **settings)
    for one, other in ((whole.model, resumed.model), (whole.personal[0], resumed.personal[0])):
        torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=0, rtol=0)
    assert state() == before


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Forward(lambda out: out if out.sum() > 0 else -out), "cannot be batched"),
        (Forward(lambda out: out - out.mean(0) / 2), "differs from autograd"),
        (Forward(lambda out: out * (1 + 1e-9 * random.random())), "random by other means"),
        (Counting(6, 3), "its own attributes"),
        (dense(nn.BatchNorm1d(8, momentum=None)), "counts batches"),
    ],
)
def test_models_that_cannot_be_stacked(device, model, reason):
    with pytest.raises(ValueError, match=f"cannot take the stacked path.*{reason}"):
        fw.simulate(model, clients(), device=device, engine="stacked")
    if device == "cuda":
        assert reason in agree(device, model, clients(), "general").engine.reason


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:99"}, "there is no device cuda:99"),
        ({"device": "gpu"}, "`cpu`, `cuda`"),
        ({"device": "cuda", "ray": "local"}, "takes no GPU"),
        ({"device": "cuda", "engine": "compiled"}, "runs on the CPU"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        fw.simulate(dense(), clients(), **settings)


def test_passes_over_a_matrix_are_numpys(device, monkeypatch):
    monkeypatch.setattr(device_linalg, "_PIECE_VALUES", 1)
    rows, groups, factors = torch.randn(6, 1300), [slice(0, 1100), slice(1100, 1300)], np.arange(10.0).reshape(2, 5)
    matrix, extra, blocks = rows[:5].to(device), rows[5].to(device), [rows[:, own].double().numpy() for own in groups]
    grams = np.array([block @ block.T for block in blocks])
    np.testing.assert_allclose(device_linalg.gram_matrices(matrix, groups, extra), grams, atol=1e-9)
    expected = grams[:, 5, :5], grams.diagonal(0, 1, 2)[:, :5]
    np.testing.assert_allclose(device_linalg.row_products(matrix, groups, extra), expected, atol=1e-9)
    expected = np.concatenate([own @ block[:5] for own, block in zip(factors, blocks, strict=True)])
    np.testing.assert_allclose(device_linalg.weighted_rows(matrix, groups, factors).cpu(), expected, rtol=1e-6)
    np.testing.assert_allclose(device_linalg.middle_means(matrix, 2).cpu(), np.median(rows[:5].numpy(), 0))


def assert_kernels_match_float64(device, convolution):
    for channels, side, stride, padding in (((3, 70), 3, 2, 1), ((20, 6), 5, 1, 0)):
        x, weight = torch.randn(3, 2, channels[0], 9, 10), torch.randn(2, channels[1], channels[0], side, side)
        own, wide = (
            [each.to(to, copy=True).requires_grad_() for each in (x, weight)] for to in (device, torch.float64)
        )
        found = convolution(*own, stride, padding)
        expected = torch.stack([F.conv2d(wide[0][:, at], wide[1][at], None, stride, padding) for at in range(2)], 1)
        assert "_Convolution" in found.grad_fn.name() or not find_spec("triton")
        slope = torch.randn_like(expected)
        found, expected = (
            [out, *torch.autograd.grad(out, at, slope.to(out))] for out, at in ((found, own), (expected, wide))
        )
        assert all((one.cpu() - other).norm() < 2e-6 * other.norm() for one, other in zip(found, expected, strict=True))


@needs_gpu
def test_convolution_kernels_on_a_gpu():
    assert_kernels_match_float64("cuda", lambda x, weight, *settings: convolve(x, weight, None, *settings))


@pytest.mark.skipif(not any(distributions(name="triton")), reason="Triton comes with PyTorch's CUDA builds for Linux")
def test_convolution_kernels_in_tritons_interpreter(tmp_path):
    code = f"""
        import runpy, sys

        sys.modules.pop("triton", None)
        from fedweave.engine.stacked.convolution import _Convolution

        runpy.run_path({__file__!r})["assert_kernels_match_float64"]("cpu", _Convolution.apply)
    """
    python(code, tmp_path, TRITON_INTERPRET="1")


@needs_gpu
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_agrees_and_resumes_on_a_gpu(preset, tmp_path):
    model, data = convolutional(nn.GroupNorm(2, 4)), clients((2, 6, 6))
    settings = {"method": preset, "device": "cuda", "measure_conflict": True}
    if "fedsr" not in preset:  # whose noise is the device's
        path = "general" if fw.preset(preset).local.defines("objective") else "stacked"
        agree("cuda", model, data, path, 1e-3, method=preset, rounds=3)
    whole = fw.simulate(model, data, data, rounds=3, **settings)
    for rounds in (2, 3) if preset != "fedga" else (3, 3):  # its steps follow the number of rounds
        resumed = fw.simulate(model, data, data, rounds=rounds, checkpoint=tmp_path, **settings)
    torch.testing.assert_close(whole.model.state_dict(), resumed.model.state_dict(), atol=0, rtol=0)


@needs_gpu
def test_private_runs_agree_on_a_gpu():
    secure = fw.Method(rule=fw.Mean(), privacy=fw.Privacy(secure=True, min_batch=3))
    agree("cuda", dense(nn.BatchNorm1d(8)), clients(), tolerance=1e-3, method=secure)
    pytest.importorskip("opacus")
    local = fw.DpSgd(noise_multiplier=0.5, delta=1e-5, reproducible=True)
    agree("cuda", dense(), clients(), "general", method=fw.Method(local=local, rule=fw.Mean()))


@needs_gpu
def test_recurrent_models_and_datasets_go_one_at_a_time_on_a_gpu():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    agree("cuda", Recurrent(2, 3, batch_first=True), clients((4, 2)), None)
    datasets = [torch.utils.data.StackDataset(*pair) for pair in clients()]
    agree("cuda", dense(), datasets, "general")


@needs_gpu
def test_clusters_agree_on_a_gpu():
    model, data = dense(), clients()[:6]
    clusters = [fw.Cluster(copy.deepcopy(model), data[at::2], data[at::2], "fedavg") for at in range(2)]
    found, expected = (fw.simulate_clusters(clusters, rounds=3, device=own).history for own in ("cuda", "cpu"))
    np.testing.assert_allclose(found["test_loss"], expected["test_loss"], rtol=1e-4)


@pytest.mark.usefixtures("elsewhere")
def test_the_command_line_takes_a_device(device):
    assert f"stacked path on {device}" in fedweave(f"run --device {device} --set engine=stacked --rounds 1").output
    for command in ("run", "compare --methods fedavg,craft"):
        assert "there is no device cuda:99" in fedweave(f"{command} --device cuda:99", 2).output
