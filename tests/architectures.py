"""Random models, made of the layers that the compiled path knows."""

from functools import partial

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from support import Forward

SMOOTH = [nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, partial(nn.GELU, "tanh"), nn.Mish, partial(nn.Softplus, 2, 5), nn.ELU]
KINKED = [nn.ReLU, nn.ReLU6, partial(nn.LeakyReLU, 0.2), nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.SELU]
FUNCTIONAL = [
    lambda x: (1 - x) / (2 + x * x),
    lambda x: x * torch.linspace(1, 2, x.shape[-1]),
    lambda x: F.relu(x + 0.1, inplace=True),
    torch.tanh,
    lambda x: x * x.sigmoid(),
    lambda x: -x / 3 - 0.5,
    lambda x: x.log_softmax(1),
    lambda x: F.softmax(x, -1),
]

activations = st.sampled_from([*SMOOTH, *KINKED, *(partial(Forward, lambda _, x, f=f: f(x)) for f in FUNCTIONAL)])
widths = st.integers(1, 9) | st.integers(10, 70)


def pairs(low, high):
    return st.integers(low, high) | st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def convolutions(draw, shape):
    groups = draw(st.sampled_from([1, 1, *(count for count in (2, 3, shape[0]) if shape[0] % count == 0)]))
    padding = draw(pairs(0, 2) | st.sampled_from(["same", "valid"]))
    stride = 1 if padding == "same" else draw(st.just(1) | pairs(1, 3))
    filters, dilation = groups * max(draw(widths) // groups, 1), draw(st.just(1) | pairs(1, 2))
    if groups == shape[0] > 1 and draw(st.booleans()):
        filters = groups
    return nn.Conv2d(shape[0], filters, draw(pairs(1, 5)), stride, padding, dilation, groups, draw(st.booleans()))


def pools():
    window = {"kernel_size": pairs(2, 3), "stride": st.none() | pairs(1, 3), "padding": pairs(0, 1)}
    return st.one_of(
        st.builds(nn.MaxPool2d, **window, dilation=pairs(1, 2), ceil_mode=st.booleans()),
        st.builds(nn.AvgPool2d, **window, ceil_mode=st.booleans(), count_include_pad=st.booleans()),
        st.builds(nn.AdaptiveAvgPool2d, pairs(1, 5)),
        st.builds(nn.AdaptiveMaxPool2d, pairs(1, 5)),
    )


def line_layers(channels):
    sizes = st.integers(1, 5), st.integers(1, 2), st.integers(0, 2)
    window = {"kernel_size": st.integers(2, 3), "stride": st.none() | st.integers(1, 3), "padding": st.integers(0, 1)}
    return st.one_of(
        st.builds(nn.Conv1d, st.just(channels), st.integers(1, 9), *sizes),
        st.builds(nn.MaxPool1d, **window, ceil_mode=st.booleans()),
        st.builds(nn.AvgPool1d, **window, count_include_pad=st.booleans()),
        st.builds(nn.AdaptiveAvgPool1d, st.integers(1, 5)),
        st.builds(nn.AdaptiveMaxPool1d, st.integers(1, 5)),
    )


def norms(width):
    """A large epsilon keeps a few values from magnifying rounding."""
    kinds = nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm, partial(nn.LayerNorm, elementwise_affine=False)
    return st.sampled_from([partial(kind, width, 0.1) for kind in kinds])


def image_layers(shape):
    channels = shape[0]
    pooled = st.builds(nn.Sequential, convolutions(shape), st.builds(nn.ReLU), st.builds(nn.MaxPool2d, pairs(2, 3)))
    residual = partial(Forward, lambda m, x: x + m.inner(x))
    return st.one_of(
        convolutions(shape),
        pooled,
        pools(),
        st.builds(residual, inner=st.builds(partial(nn.Conv2d, channels, channels, 3, padding=1))),
        st.builds(partial(Forward, lambda _, x: x * x.mean((2, 3), keepdim=True))),
        st.builds(partial(Forward, lambda _, x: F.pad(x.permute(0, 1, 3, 2)[:, :, ::2], (1, 0)))),
        st.builds(
            partial(Forward, lambda m, x: torch.cat([x, m.inner(x)], 1)),
            inner=st.builds(partial(nn.Conv2d, channels, 3, 1)),
        ),
        st.builds(
            partial(Forward, lambda m, x: x + m.shift), shift=st.builds(lambda: nn.Parameter(torch.randn(shape[1], 1)))
        ),
        st.builds(partial(Forward, lambda m, x: m.inner(x.flatten(2)).unsqueeze(2)), inner=line_layers(channels)),
        st.builds(nn.Sequential, st.builds(partial(nn.BatchNorm2d, channels, 0.1)), st.builds(nn.ReLU)),
        st.builds(nn.Linear, st.just(shape[2]), st.integers(1, 9)),
        *[
            st.builds(partial(nn.GroupNorm, n, channels))
            for n in (1, 2)
            if not channels % n and shape[1] * shape[2] > 8
        ],
    )


@st.composite
def models(draw, dropout=False):
    """A model with 3 or more outputs, and the shape of its rows."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    image = st.tuples(st.integers(1, 5), st.integers(1, 14), st.integers(1, 14))
    shape, layers = draw(image | st.tuples(widths) | image), []
    x = torch.zeros(2, *shape)

    def add(layer):
        nonlocal x
        try:
            found = layer(x.clone())
        except RuntimeError:  # it does not fit what came before
            return
        if found.isfinite().all():
            x = found
            layers.append(layer)

    if len(shape) == 3 and draw(st.booleans()):  # so that the layers after it must pass gradients back
        add(nn.Conv2d(shape[0], draw(widths), 1))
    for _ in range(draw(st.integers(1, 4)) if len(shape) == 3 else 0):
        add(draw(image_layers(x.shape[1:])))
        if draw(st.booleans()):
            add(nn.Dropout2d(0.3) if dropout and draw(st.booleans()) else draw(activations)())
    add(draw(st.sampled_from([nn.Flatten(), Forward(lambda _, x: x.reshape(x.size(0), -1))])))
    for _ in range(draw(st.integers(0, 2))):
        add(nn.Linear(x.shape[1], draw(widths), draw(st.booleans())))
        if draw(st.booleans()):
            add(draw(norms(x.shape[1]))())
        add(draw(activations)())
        if dropout:
            add(nn.Dropout(draw(st.sampled_from([0, 0.2, 0.5]))))
    model = nn.Sequential(*layers)
    for parameter in model.parameters():
        parameter.requires_grad = draw(st.integers(0, 5)) < 5
    return model.append(nn.Linear(x.shape[1], draw(st.integers(3, 20)))), shape
