"""Crop, flip and colour jitter for a whole batch at once."""

import torch
from torch import Tensor
from torch.nn import functional as F

JITTER = 0.1
_LUMA = (0.299, 0.587, 0.114)


def augment(images: Tensor) -> Tensor:
    """A new NCHW batch in which each image has its own shift, flip and colours. Draws from the global generator."""
    return _jitter(_crop_and_flip(images))


def _crop_and_flip(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    margin = min(height, width) // 8
    crops = F.pad(images, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * margin + 1, (2, count), device=images.device)
    cropped = crops[torch.arange(count, device=images.device), :, top, left]
    flipped = (torch.rand(count, device=images.device) < 0.5).nonzero()[:, 0]
    return cropped.index_copy_(0, flipped, cropped.index_select(0, flipped).flip(3))


def _jitter(images: Tensor) -> Tensor:
    """Brightness, contrast and saturation are all linear in the channels, so one small matrix applies them."""
    count, channels = images.shape[:2]
    pixels = images.flatten(2)
    brightness, contrast, saturation = pixels.new_empty(3, count, 1, 1).uniform_(1 - JITTER, 1 + JITTER)
    identity = torch.eye(channels, dtype=pixels.dtype, device=pixels.device)
    to_grey = pixels.new_tensor(_LUMA).expand(3, 3) if channels == 3 else identity
    mix = brightness * contrast * (saturation * identity + (1 - saturation) * to_grey)
    offset = brightness * (1 - contrast) * (to_grey @ pixels.mean(2, keepdim=True))
    jittered = torch.bmm(mix, pixels).add_(offset)
    darkest, brightest = (float(value) for value in pixels.aminmax())
    return jittered.clamp_(min(darkest, 0.0), max(brightest, 1.0)).view_as(images)
