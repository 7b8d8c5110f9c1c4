"""Inputs and gradients as small pictures."""

import math

import numpy as np
import torch
from PIL import ImageColor
from torch import Tensor

from gradsight.report.page import BLUE, RED, inline_pixels

_LONGEST_SIDE = 320


def is_image(example: Tensor) -> bool:
    return example.ndim > 1 and min(_channels_first(example).shape[1:]) > 1


def input_picture(example: Tensor, low: Tensor, high: Tensor) -> str:
    """`low` is drawn black and `high` white."""
    planes = _channels_first((example - low) / (high - low).clamp_min(1e-30)).clamp(0, 1)
    pixels = planes.permute(1, 2, 0) if len(planes) == 3 else planes.mean(0)
    return _inline(255 * pixels)


def signed_picture(example: Tensor) -> str:
    """Positive values in orange and negative in blue, on white. The scale ignores a few outliers."""
    # Not the largest channel: in an L-inf perturbation all are equal, and rounding would choose the sign.
    values = _channels_first(example.double().nan_to_num(0, 0, 0)).mean(0)
    sizes = values.abs()[values != 0]
    strength = (values / (np.quantile(sizes.numpy(), 0.98) if len(sizes) else 1)).clamp(-1, 1)[..., None]
    ink = torch.where(strength > 0, torch.tensor(ImageColor.getrgb(RED)), torch.tensor(ImageColor.getrgb(BLUE)))
    return _inline(255 + strength.abs() * (ink - 255))


def _channels_first(example: Tensor) -> Tensor:
    """Any input as (channels, height, width). A vector becomes one row."""
    if example.ndim == 3 and example.shape[2] in (1, 3) and example.shape[0] not in (1, 3):
        return example.permute(2, 0, 1)
    planes = torch.atleast_2d(example)
    return planes.reshape(-1, *planes.shape[-2:])


def _inline(pixels: Tensor) -> str:
    down, across = (math.ceil(side / _LONGEST_SIDE) for side in pixels.shape[:2])
    if len(pixels) > 1 and max(pixels.shape[:2]) < 4 * min(pixels.shape[:2]):
        down = across = max(down, across)  # a photograph keeps its proportions
    return inline_pixels(pixels[::down, ::across].round().to(torch.uint8).contiguous().numpy())
