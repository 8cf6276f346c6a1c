"""A feature map's style, which is each channel's mean and deviation, and the ways to change it in training."""

import numpy as np
import torch
from torch import Tensor

_EPSILON = 1e-6
_MIXING = 0.1  # of the Beta distribution, so that most mixes are near one of their two styles


def style_of(features: Tensor) -> Tensor:
    """Rows by 2 (mean, deviation) by channels, detached. A dense layer's output counts as one channel."""
    variance, mean = torch.var_mean(_as_map(features.detach()), 2, correction=0)
    return torch.stack([mean, (variance + _EPSILON).sqrt()], 1)


def restyled(features: Tensor, old: Tensor, new: Tensor) -> Tensor:
    factor = new[:, 1] / old[:, 1]
    shape = (*factor.shape, *[1] * (features.ndim - 2))
    return torch.addcmul((new[:, 0] - factor * old[:, 0]).view(shape), features, factor.view(shape))


def summary_of(styles: Tensor) -> Tensor:
    """The mean and the deviation of many rows' styles."""
    return torch.stack([styles.mean(0), styles.std(0, correction=0)])


def shifted(styles: Tensor, summary: Tensor, random: np.random.Generator) -> Tensor:
    """Rows whose styles are spread over the batch's own keep them, and the other half draw from another client's."""
    noise = torch.from_numpy(random.standard_normal(styles.shape)).to(styles)
    drawn, kept = summary[0] + summary[1] * noise, _spread_out(styles.flatten(1), len(styles) // 2, random)
    drawn[:, 1].clamp_(min=0)
    drawn[kept] = styles[kept]
    return drawn


def explored(styles: Tensor, originals: int, reach: float) -> Tensor:
    """The styles of the rows after the first `originals` move away from the batch's mean."""
    copies = styles[originals:]
    return torch.cat([styles[:originals], copies + reach * (copies - styles[:originals].mean(0))])


def mixed(styles: Tensor, random: np.random.Generator) -> Tensor:
    shares = torch.from_numpy(random.beta(_MIXING, _MIXING, (len(styles), 1, 1))).to(styles)
    return styles.lerp(styles[random.permutation(len(styles))], shares)


def balancing(labels: Tensor, random: np.random.Generator) -> Tensor:
    """As many rows again, each from whichever of the batch's classes is then the rarest."""
    _, classes, counts = np.unique(labels.cpu().numpy(), return_inverse=True, return_counts=True)
    rows = []
    for _ in range(len(labels)):
        rarest = counts.argmin()
        counts[rarest] += 1
        members = np.flatnonzero(classes == rarest)
        rows.append(members[random.integers(len(members))])
    return torch.tensor(rows)


def _as_map(features: Tensor) -> Tensor:
    return features.unsqueeze(1) if features.ndim == 2 else features.flatten(2)


def _spread_out(points: Tensor, count: int, random: np.random.Generator) -> list[int]:
    """The seeding of k-means++."""
    distances = torch.cdist(points.double(), points.double()).square().nan_to_num(0, 0, 0).cpu().numpy()
    nearest, chosen = np.ones(len(points)), list[int]()
    while len(chosen) < count and nearest.any():
        chosen.append(int(random.choice(len(points), p=nearest / nearest.sum())))
        nearest = np.minimum(nearest, distances[chosen[-1]]) if len(chosen) > 1 else distances[chosen[-1]].copy()
        nearest[chosen] = 0
    return chosen
