"""A picture of real images above the ones recovered from updates."""

import io
from collections.abc import Mapping, Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

Pairs = Sequence[tuple[Tensor, Tensor]]

_TILE, _STEP, _LINE, _MARGIN, _LABELS = 56, 58, 22, 16, 84
_PANEL_HEIGHT = 2 * _LINE + 2 * _STEP + _MARGIN
_LEAST_WIDTH = 3 * _STEP


def draw_sheet(panels: Mapping[str, Mapping[str, Pairs]]) -> bytes:
    """A PNG with a band for each panel, in which each defence's pairs stand side by side."""
    groups = [pairs for panel in panels.values() for pairs in panel.values()]
    width = max(max(map(len, groups)) * _STEP, _LEAST_WIDTH) + _MARGIN
    real = torch.stack([real for pairs in groups for real, _ in pairs])
    low, high = real.amin((0, 2, 3))[:, None, None], real.amax((0, 2, 3))[:, None, None]
    size = _MARGIN + _LABELS + width * max(map(len, panels.values())), _MARGIN + _PANEL_HEIGHT * len(panels)
    sheet = Image.new("RGB", size, "white")
    pen, large, small = ImageDraw.Draw(sheet), ImageFont.load_default(17), ImageFont.load_default(14)
    for band, (title, panel) in enumerate(panels.items()):
        top = _MARGIN + band * _PANEL_HEIGHT + 2 * _LINE
        pen.text((_MARGIN, top - 2 * _LINE), title, "black", large)
        for line, label in enumerate(("Real", "Recovered")):
            pen.text((_MARGIN, top + line * _STEP + _TILE // 2), label, "dimgray", small, "lm")
        for column, (defence, pairs) in enumerate(panel.items()):
            left = _MARGIN + _LABELS + column * width
            pen.text((left, top - _LINE + 2), f"Defence: {defence}", "dimgray", small)
            for place, pair in enumerate(pairs):
                for line, image in enumerate(pair):
                    shades = (image - low) / (high - low).clamp(min=1e-12)
                    sheet.paste(_tile(shades), (left + place * _STEP, top + line * _STEP))
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()


def _tile(shades: Tensor) -> Image.Image:
    pixels = (shades.clamp(0, 1) * 255).round().byte().expand(3, -1, -1).permute(1, 2, 0)
    return Image.fromarray(pixels.contiguous().numpy()).resize((_TILE, _TILE), Image.Resampling.NEAREST)
