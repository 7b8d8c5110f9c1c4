"""Defences that give the input a staircase, or take it out of PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from scipy import fft
from torch import nn

from tests.suites.fashion.zoo import Classifier, plain, robust


def paint_bands(x):
    canvas = torch.zeros_like(x)
    for level in range(1, 6):
        reached = x >= (level - 0.5) / 5
        canvas[reached] = level / 5
    return canvas


def coarsen_rows(x):
    """Every fourth row keeps its gradient, so the loss does respond."""
    out = x * 6
    for first in (0, 1, 2):
        rows = out[:, :, first::4]
        rows.add_(0.5).trunc_()
    return out / 6


class ToneCurve(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.linspace(0, 1, 256) ** 0.8)

    def forward(self, x):
        codes = (x * 255).long().clamp(0, 255)
        return self.table[codes]


class PixelTokens(nn.Module):
    """Token numbers are shuffled, so they say nothing about brightness."""

    def __init__(self):
        super().__init__()
        vocabulary = torch.tensor([4, 0, 6, 2, 7, 1, 5, 3])
        self.register_buffer("edges", (torch.arange(7) + 0.5) / 7)
        self.register_buffer("vocabulary", vocabulary)
        self.embedding = nn.Embedding.from_pretrained(vocabulary.argsort()[:, None] / 7)

    def forward(self, x):
        bucket = torch.bucketize(x.contiguous(), self.edges)
        tokens = self.vocabulary[bucket]
        return self.embedding(tokens).squeeze(-1)


class PairCodebook(nn.Module):
    """Vector quantisation of pairs of neighbouring pixels."""

    def __init__(self):
        super().__init__()
        greys = torch.linspace(0, 1, 6)[:, None].expand(6, 2)
        edges = torch.tensor([[0.0, 0.4], [0.1, 0.8], [0.5, 0.85]])
        self.register_buffer("codes", torch.cat([greys, edges, edges.flip(1)]))

    def affinity(self, x):
        return x.reshape(-1, 2) @ self.codes.T - 0.5 * self.codes.square().sum(dim=1)

    def forward(self, x):
        nearest = self.affinity(x).max(dim=1).indices
        return self.codes.index_select(0, nearest).view_as(x)


def posterise_sheet(x):
    """The whole batch crosses to PIL as one wide picture."""
    sheet = x[:, 0].permute(1, 0, 2).reshape(28, -1)
    pixels = sheet.mul(255).byte().cpu().numpy()
    poster = ImageOps.posterize(Image.fromarray(pixels), 4)
    returned = torch.frombuffer(bytearray(poster.tobytes()), dtype=torch.uint8)
    return returned.view(28, -1, 28).transpose(0, 1)[:, None].to(x) / 240


def low_pass(x):
    """Leaves as pixels with the batch last, and returns as fewer cosine coefficients."""
    stack = x[:, 0].permute(1, 2, 0).double().numpy(force=True)
    spectrum = fft.dctn(stack, axes=(0, 1), norm="ortho")[:16, :16]
    kept = torch.as_tensor(spectrum, dtype=x.dtype, device=x.device)
    basis = cosine_basis().to(x)
    return (basis.T @ kept.permute(2, 0, 1) @ basis)[:, None]


def cosine_basis():
    return torch.from_numpy(fft.dct(np.eye(28), axis=0, norm="ortho")[:16]).float()


def clear_mantissa(x):
    """Keeps three bits of a float in [1, 2), by way of its bit pattern."""
    bits = (x + 1.0625).view(torch.int32)
    kept = bits & -(1 << 20)
    return kept.view(torch.float32) - 1


def store_in_float8(x):
    """The scale that fills the format's range makes the gradient underflow it."""
    packed = (x * 448).to(torch.float8_e4m3fn)
    return packed.to(x.dtype) / 448


def _companded(x: torch.Tensor) -> torch.Tensor:
    steps = torch.floor(torch.log1p(x) * 10.0 + 0.5)
    return torch.expm1(steps / 10.0)


class ScriptedCompander(nn.Module):
    def __init__(self):
        super().__init__()
        self.compand = torch.jit.script(_companded)

    def forward(self, x):
        return self.compand(x)


def _tile_job(tile):
    return (torch.ceil(tile * 9 - 0.5) / 9).abs()


def quantise_in_threads(x):
    with ThreadPoolExecutor(2) as pool:
        tiles = list(pool.map(_tile_job, x.chunk(2, dim=2)))
    return torch.cat(tiles, dim=2)


def roughness(image):
    across, down = image.diff(dim=3), image.diff(dim=2)
    return across.square().sum() + down.square().sum()


def optimised_denoiser(x):
    estimate = x.detach().clone().requires_grad_()
    optimiser = torch.optim.SGD([estimate], lr=0.1)
    with torch.enable_grad():
        for _ in range(2):
            optimiser.zero_grad()
            (0.5 * roughness(estimate)).backward()
            optimiser.step()
    return estimate.detach()


def fit_thumbnail(x):
    """Fits a half-size image by gradient descent. The input enters through the inner gradient only."""
    with torch.enable_grad():
        latent = x.new_zeros(len(x), 1, 14, 14, requires_grad=True)
        for _ in range(2):
            misfit = (F.interpolate(latent, scale_factor=2) - x).square().sum()
            (slope,) = torch.autograd.grad(misfit, latent)
            latent = latent - 0.11 * slope
    return F.interpolate(latent, scale_factor=2)


def indexed_write():
    return Classifier(paint_bands, robust()).eval()


def strided_write():
    return Classifier(coarsen_rows, robust()).eval()


def tone_table():
    return nn.Sequential(ToneCurve(), robust()).eval()


def pixel_tokens():
    return nn.Sequential(PixelTokens(), robust()).eval()


def codebook():
    return nn.Sequential(PairCodebook(), robust()).eval()


def contact_sheet():
    return Classifier(posterise_sheet, robust()).eval()


def scipy_spectrum():
    return Classifier(low_pass, plain()).eval()


def mantissa_bits():
    return Classifier(clear_mantissa, robust()).eval()


def float8():
    return Classifier(store_in_float8, robust()).eval()


def scripted():
    return nn.Sequential(ScriptedCompander(), robust()).eval()


def threaded():
    return Classifier(quantise_in_threads, robust()).eval()


def inner_optimiser():
    return Classifier(optimised_denoiser, robust()).eval()


def inner_gradient():
    return Classifier(fit_thumbnail, plain()).eval()


MODELS = (
    indexed_write,
    strided_write,
    tone_table,
    pixel_tokens,
    codebook,
    contact_sheet,
    scipy_spectrum,
    mantissa_bits,
    float8,
    scripted,
    threaded,
    inner_optimiser,
    inner_gradient,
)
