import platform
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from architectures import KINKED, SMOOTH, models
from fedweave.core.flat import FlatView
from fedweave.engine.compiled.check import errors_against_autograd
from fedweave.engine.compiled.plan import Layout, Plan
from fedweave.engine.compiled.trace import trace
from fedweave.engine.kernels.ir import LANES
from support import ROOT, Forward, assert_close, clients, flat, full_batch, plain_fedavg, python

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@settings(max_examples=150)
@given(models(), st.integers(2, 25) | st.integers(60, 150))
def test_random_architectures_train_and_score_as_autograd_does(drawn, rows):
    model, shape = drawn
    [(x, y)] = train = clients([rows], shape)
    result = fw.simulate(model, train, train, method=full_batch(), rounds=1, engine="compiled")
    expected = plain_fedavg(model, train)
    assert (flat(result.model) - expected).norm() <= 2e-3 * (flat(model) - expected).norm() + 1e-6
    output = result.model.eval()(x.clone())
    assert_close(result.history["test_loss"][0], F.cross_entropy(output, y).item(), 1e-4)
    assert abs(result.history["accuracy"][0] * rows - (output.argmax(1) == y).sum()) < 0.5


@pytest.mark.parametrize("name", ["mlp", "lenet", "cnn", "resnet8", "separable"])
def test_full_sized_models_take_torchs_steps(name):
    shape = 3, 32, 32
    separable = nn.Conv2d(3, 40, 1), nn.Conv2d(40, 40, 3, 2, 1, groups=40), nn.SiLU(), nn.Flatten(), nn.Linear(10240, 3)
    model = nn.Sequential(*separable) if name == "separable" else fw.build_model(name, shape, 3)
    train = clients([3, 70], shape)
    found, expected = (
        fw.simulate(model, train, method=full_batch(), rounds=1, engine="compiled"),
        plain_fedavg(model, train),
    )
    assert (flat(found.model) - expected).norm() <= 5e-3 * (flat(model) - expected).norm()


@settings(max_examples=40)
@given(models(dropout=True))
def test_random_architectures_with_dropout_match_autograd_under_the_same_masks(drawn):
    model, shape = drawn
    plan = Plan(trace(model, shape), Layout.of(model, FlatView(model)), training=True)
    assert max(errors_against_autograd(plan, model)) < 1e-3


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are x86's instruction sets")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", "+sse2"])
def test_narrower_vectors(features, tmp_path):
    if "+avx2" in features and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has no AVX2")
    if LANES == 8 and "+avx2" in features:
        pytest.skip("all the other tests use AVX2 here")
    code = f"""
        import runpy
        from hypothesis import settings
        from fedweave.engine.kernels.ir import LANES

        tests = runpy.run_path({str(ROOT / "tests" / "engine" / "test_compiled.py")!r})
        check = tests["test_random_architectures_train_and_score_as_autograd_does"].hypothesis.inner_test
        tests["given"](tests["models"](), tests["st"].integers(2, 70))(
            settings(max_examples=25, derandomize=True, deadline=None, database=None)(check)
        )()
        print(LANES)
    """
    lanes = python(code, tmp_path, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)
    assert int(lanes) == (8 if "avx" in features else 4)


@pytest.mark.parametrize("activation", SMOOTH + KINKED)
def test_activations_far_from_zero(activation):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), activation())
    nn.init.ones_(model[0].weight)
    for value in (-1e4, -90.0, -7.0, -1e-3, 1e-3, 2.9, 7.0, 90.0, 1e4):
        train, rate = [(torch.tensor([[value]]), torch.zeros(1))], 1 / abs(value)
        options = {"rounds": 1, "loss": lambda output, _: output.mean(), "method": full_batch(lr=rate)}
        ours, torchs = (fw.simulate(model, train, engine=path, **options) for path in ("compiled", "general"))
        assert_close(ours.history["train_loss"][0], torchs.history["train_loss"][0])
        assert_close(flat(ours.model), flat(torchs.model))


def test_dropout_drops_its_share_anew_on_each_step_and_not_in_evaluation():
    outputs = []

    def loss(output, _):
        outputs.append(output.detach().clone())
        return 0 * output.sum()

    model = nn.Sequential(nn.Linear(1, 500), nn.Dropout(0.3))
    train, method = [(torch.ones(40, 1), torch.zeros(40))], fw.Method(local=fw.LocalSgd(batch_size=20))
    fw.simulate(model, train, train, method=method, rounds=2, eval_every=2, loss=loss, engine="compiled")
    steps, whole = torch.stack(outputs[-5:-1]), model[0](torch.ones(1)).detach()
    assert abs((steps == 0).float().mean() - 0.3) < 0.01
    assert len((steps == 0).flatten(0, 1).unique(dim=0)) == 80
    assert_close(steps, (steps != 0) * whole / 0.7)
    assert_close(outputs[-1], whole.expand(40, -1))


def test_a_layer_that_is_used_twice():
    model = Forward(lambda m, x: m.head(m.shared(m.shared(x).tanh())), shared=nn.Linear(6, 6), head=nn.Linear(6, 3))
    train = clients([10])
    found = fw.simulate(model, train, method=full_batch(epochs=3), rounds=1, engine="compiled")
    assert_close(flat(found.model), plain_fedavg(model, train, steps=3))


def hooked():
    model = nn.Linear(6, 3)
    model.register_forward_hook(lambda _, __, output: 2 * output)
    return model


def counting(model, x):
    model.calls += 1
    return model.a(x)


def unusual(function, calls=0):
    return Forward(function, a=nn.Linear(6, 3), calls=calls)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            nn.Sequential(unusual(lambda m, x: m.a(F.normalize(x, dim=0)))),
            "normalize, which has no kernel, .* in Forward '0'",
        ),
        (hooked(), "hooks"),
        (unusual(lambda m, x: m.a(x if x.sum() > 0 else -x)), "sum"),
        (unusual(lambda m, x: m.a(x) * len(x)), "batch size"),
        (unusual(lambda m, x: m.a(x - x.mean(0))), "batch"),
        (unusual(lambda m, x: m.a(x.flip(0)).flip(0)), "mixes the rows"),
        (unusual(lambda m, x: m.a(x) + m.a(x).detach()), "detaches"),
        (unusual(counting), "its own attributes"),
        (unusual(counting, torch.zeros(1)), "its own attributes"),
        (unusual(lambda m, x: m.a(x if m.calls.random() < 2 else -x), np.random.default_rng(0)), "its own attributes"),
        (unusual(lambda m, x: m.a(x + 1e-45)), "take for zero"),
    ],
)
def test_what_the_kernels_cannot_reproduce_takes_the_general_path(model, reason):
    train = clients([12])
    result = fw.simulate(model, train, method=full_batch(), rounds=2)
    assert result.engine.path == "general"
    assert re.search(reason, result.engine.reason)
    assert_close(flat(result.model), plain_fedavg(model, train, 2))
    with pytest.raises(ValueError, match="cannot take the compiled path"):
        fw.simulate(model, train, engine="compiled")


def test_a_branch_on_a_large_batch_is_found():
    result = fw.simulate(
        unusual(lambda m, x: m.a(x if len(x) < 50 else -x)), clients([60]), method=full_batch(), rounds=1
    )
    assert result.engine == ("general", "what it computes depends on the batch size")


def test_a_layer_with_no_kernel_is_left_to_torch_only_where_the_others_outweigh_it():
    small, large = (nn.Sequential(nn.Linear(6, n), nn.PReLU(), nn.Linear(n, n), nn.Linear(n, 3)) for n in (8, 800))
    found = [fw.simulate(model, clients([12]), rounds=1).engine for model in (small, large)]
    assert found[0] == ("general", "too much of it has no kernel: prelu")
    assert found[1] == ("compiled", "every layer but prelu has a kernel, and the result matches autograd")


def test_a_gradient_that_the_recording_cannot_see_is_caught_by_the_check():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x)
        backward = staticmethod(lambda _, gradient: -gradient)

    model, train = unusual(lambda m, x: Reversed.apply(m.a(x))), clients([12])
    result = fw.simulate(model, train, method=full_batch(), rounds=1)
    assert result.engine.path == "general"
    assert_close(flat(result.model), plain_fedavg(model, train))


def test_kernels_are_cached_between_runs(tmp_path):
    code = """
        import fedweave as fw, support
        fw.simulate(support.mlp(), support.clients([5]), rounds=1, engine="compiled")
    """
    first, second = (python(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2))
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second
