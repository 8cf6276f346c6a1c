"""Random changes to images, a batch at a time."""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedweave.core.settings import Settings

_WIDEST = 4 / 3
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YIQ = np.array([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


class Augment(Settings):
    """Each training image is cropped, flipped and recoloured anew in every epoch. The defaults suit photographs."""

    crop: float = Field(default=0.7, gt=0, le=1, description="The least share of the area that a crop keeps. 1 is off.")
    flip: bool = Field(default=True, description="Mirror half of the images. Turn it off for digits and letters.")
    rotate: float = Field(default=0.0, ge=0, le=180, description="Turn by up to this many degrees either way.")
    jitter: float = Field(
        default=0.4, ge=0, le=1, description="Scale brightness, contrast and saturation by up to this much either way."
    )
    hue: float = Field(default=0.4, ge=0, le=0.5, description="Shift the hue by up to this share of the colour wheel.")
    grey: float = Field(default=0.1, ge=0, le=1, description="The share of images that lose their colour.")

    def __call__(self, x: Tensor, random: np.random.Generator) -> Tensor:
        if x.ndim != 4 or not x.is_floating_point():
            raise ValueError(f"it needs float images of shape (channels, height, width), not {tuple(x.shape[1:])}")
        images = x if x.dtype == torch.float64 else x.float()
        # Standardising has moved black and white, and the batch's own extremes find them again.
        black, white = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
        if self.crop < 1 or self.flip or self.rotate:
            windows = torch.from_numpy(self._windows(len(x), x.shape[3] / x.shape[2], random)).to(images.dtype)
            grid = F.affine_grid(windows, list(x.shape), align_corners=False)
            images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        if self.jitter or (x.shape[1] == 3 and (self.hue or self.grey)):
            span = (white - black).clamp(min=1e-12)
            images = self._recoloured((images - black) / span, random).mul_(span).add_(black)
        return images.to(x.dtype)

    def _windows(self, count: int, shape: float, random: np.random.Generator) -> np.ndarray:
        """For each image, the affine map from the result's coordinates to its own, which both run from -1 to 1."""
        area = random.uniform(self.crop, 1, count)
        aspect = np.exp(random.uniform(-1, 1, count) * np.minimum(math.log(_WIDEST), -np.log(area)))
        sides = np.sqrt([area * aspect, area / aspect]).T
        centres = random.uniform(-1, 1, (count, 2)) * (1 - sides)
        sides[:, 0] *= random.choice([-1, 1], count) if self.flip else 1
        turns = _turns(np.radians(random.uniform(-self.rotate, self.rotate, count))) * [[1, 1 / shape], [shape, 1]]
        return np.concatenate([turns * sides[:, None], centres[:, :, None]], 2)

    def _recoloured(self, images: Tensor, random: np.random.Generator) -> Tensor:
        """`images` run from 0 to 1. In YIQ, hue is a turn and saturation a factor, so all steps are one matrix."""
        count, channels = images.shape[:2]
        brightness, contrast, saturation = random.uniform(1 - self.jitter, 1 + self.jitter, (3, count))
        mixes, luma = np.tile(np.eye(channels), (count, 1, 1)), np.full(channels, 1 / channels)
        if channels == 3:
            saturation *= random.random(count) >= self.grey
            mixes[:, 1:, 1:] = _turns(math.tau * random.uniform(-self.hue, self.hue, count)) * saturation[:, None, None]
            mixes, luma = np.linalg.inv(_TO_YIQ) @ mixes @ _TO_YIQ, _LUMA
        offsets = brightness * (1 - contrast) * (images.mean((2, 3)).numpy() @ luma)
        added, factors = (
            torch.from_numpy(each).to(images.dtype)
            for each in (offsets[:, None, None], mixes * (brightness * contrast)[:, None, None])
        )
        return torch.baddbmm(added, factors, images.flatten(2)).clamp_(0, 1).view(images.shape)


def _turns(angles: np.ndarray) -> np.ndarray:
    cosine, sine = np.cos(angles), np.sin(angles)
    return np.array([[cosine, -sine], [sine, cosine]]).transpose(2, 0, 1)
