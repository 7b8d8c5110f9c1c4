"""Stages that go before a net and stay near the identity. A line marked ``# masks`` is one to blame."""

import copy
import io
import os
import pickle
import time

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from scipy import ndimage

CENTRES = torch.linspace(0, 1, 6)


def quantised_tensor(x):
    packed = torch.quantize_per_tensor(x, 1 / 6, 0, torch.quint8)  # masks
    return packed.dequantize()  # masks


def webp(x):
    decoded = []
    for image in (x[:, 0] * 255).round().byte().numpy():  # masks
        file = io.BytesIO()
        Image.fromarray(image).save(file, format="WEBP", quality=40, method=0)
        decoded.append(np.array(Image.open(file).convert("L")))
    return torch.as_tensor(np.array(decoded))[:, None] / 255  # masks


def pil_blur(x):
    pictures = [Image.fromarray(np.uint8(image[0].detach() * 255)) for image in x]  # masks
    blurred = [np.array(picture.filter(ImageFilter.GaussianBlur(0.7))) for picture in pictures]
    return torch.stack([torch.from_numpy(each) for each in blurred]).unsqueeze(1).float() / 255  # masks


def smooth_scipy(x):
    smooth = ndimage.gaussian_filter(x.numpy(force=True), (0, 0, 0.6, 0.6))  # masks
    return x.new_tensor(smooth)  # masks


def pickled(x):
    message = pickle.dumps(x.detach())  # masks
    return pickle.loads(message)  # masks


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)  # masks
    file.seek(0)
    return torch.load(file, weights_only=True)  # masks


def deep_copied(x):
    kept = copy.deepcopy(x.detach())  # masks
    return kept.clamp(0, 1)


def floor_divided(x):
    return (x * 255 + 20) // 40 * 40 / 255  # masks


def bit_mask(x):
    codes = (x * 255).to(torch.uint8)  # masks
    return ((codes & 0xE0) | 0x10).float() / 255  # masks


def magic_number(x):
    lifted = x + 2.0**20  # masks
    return lifted - 2.0**20  # masks


def half_offset(x):
    lifted = x.half() + 200  # masks
    return (lifted - 200).float()  # masks


def one_hot_levels(x):
    level = torch.searchsorted(CENTRES[1:] - 0.1, x.contiguous())  # masks
    return F.one_hot(level, 6).float() @ CENTRES  # masks


def heaviside_stairs(x):
    steps = torch.heaviside(x[..., None] - CENTRES[1:] + 0.1, torch.zeros(()))  # masks
    return steps.mean(dim=-1)


def k_means(x):
    pixels, centres = x.flatten(1)[..., None], torch.linspace(0, 1, 5).expand(len(x), 1, 5)
    for _ in range(2):
        member = F.one_hot((pixels - centres).abs().argmin(dim=2), 5).float()  # masks
        centres = ((member * pixels).sum(1, keepdim=True) + centres) / (member.sum(1, keepdim=True) + 1)
    return (member * centres).sum(dim=2).view_as(x)


def _stairs(image):
    return torch.ceil(image * 6 - 0.5) / 6  # masks


def vmapped(x):
    return torch.vmap(_stairs)(x)


def forked(x):
    return torch.jit.wait(torch.jit.fork(_stairs, x))


def checkpointed(x):
    return torch.utils.checkpoint.checkpoint(_stairs, x, use_reentrant=False)


@torch.library.custom_op("varied::posterise", mutates_args=())
def _posterise(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.round(x.numpy(force=True) * 6) / 6)  # masks


def custom_operator(x):
    return _posterise(x)  # masks


def quantised_spectrum(x):
    spectrum = torch.view_as_real(torch.fft.rfft2(x, norm="ortho"))
    coarse = torch.round(spectrum * 4) / 4  # masks
    return torch.fft.irfft2(torch.view_as_complex(coarse), s=(28, 28), norm="ortho")


def low_rank(x):
    u, s, vh = np.linalg.svd(x.detach().numpy())  # masks
    return torch.from_numpy((u[..., :8] * s[..., None, :8]) @ vh[..., :8, :])  # masks


def half_detached(x):
    top, bottom = x[:, :, :20], x[:, :, 20:]
    return torch.cat([top.data, bottom], dim=2)  # masks


def decoy_gradient(x):
    decoy = x.flip(2).roll(5, 3)
    return x.detach() + decoy - decoy.detach()  # masks


def hashed_noise(x):
    noise = torch.frac(torch.sin(x * 9173.0) * 437.585)  # masks
    return x + 0.03 * noise


def total_variation(x):
    clean = x.detach().clone()  # masks
    for _ in range(4):
        clean = clean + 0.3 * (x.detach() - clean) + 0.1 * (F.avg_pool2d(clean, 3, 1, 1) - clean).tanh()  # masks
    return clean


def window_mode(x):
    windows = F.unfold((x * 7).int().float(), 2, padding=1)  # masks
    return windows.mode(dim=1).values.view(-1, 1, 29, 29)[..., 1:, 1:] / 7


def sigmoid_stairs(x):
    steps = torch.sigmoid((x[..., None] - CENTRES[1:] + 0.1) * 500)  # masks
    return steps.mean(dim=-1)


def system_noise(x):
    noise = np.frombuffer(os.urandom(x.numel()), np.uint8).reshape(x.shape)  # masks
    return x + torch.tensor(noise / 255 - 0.5).float() * 0.4  # masks


def clock_shift(x):
    shift = time.perf_counter_ns() // 1000 % 3 - 1  # masks
    return x.roll(shift, dims=3)  # masks


MASKED = (
    *(quantised_tensor, webp, pil_blur, smooth_scipy, pickled, saved_and_loaded, deep_copied, floor_divided, bit_mask),
    *(magic_number, half_offset, one_hot_levels, heaviside_stairs, k_means, vmapped, forked, checkpointed),
    *(custom_operator, quantised_spectrum, low_rank, half_detached, decoy_gradient, hashed_noise, total_variation),
    *(window_mode, sigmoid_stairs),
)
RANDOM = (system_noise, clock_shift)


def gamma(x):
    return (x + 0.05) ** 0.9 - 0.05


def standardised(x):
    return (x - x.mean((1, 2, 3), keepdim=True)) / x.std((1, 2, 3), keepdim=True) * 0.32 + 0.29


def min_max(x):
    low, high = x.flatten(1).min(1).values.view(-1, 1, 1, 1), x.amax((1, 2, 3), keepdim=True)
    return (x - low) / (high - low)


def torch_median(x):
    return F.unfold(F.pad(x, (1, 1, 1, 1), "replicate"), 3).median(dim=1).values.view_as(x)


def leaky_by_mask(x):
    shifted = x - 0.1
    return shifted * (shifted > 0) + 0.5 * shifted * (shifted <= 0) + 0.1


def fake_quantised(x):
    return torch.fake_quantize_per_tensor_affine(x, 1 / 255, 0, 0, 255)


def checked_range(x):
    if x.min() < -1 or not torch.isfinite(x).all():
        raise ValueError("not an image")
    return x / 255 if x.max().item() > 2 else x


def resampled(x):
    return F.interpolate(F.interpolate(x, size=40, mode="nearest"), size=28, mode="bilinear")


HEALTHY = (gamma, standardised, min_max, torch_median, leaky_by_mask, fake_quantised, checked_range, resampled)
