"""Classifiers with a sound gradient whose code looks suspicious."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.suites.fashion.zoo import Classifier, plain, robust
from tests.suites.masked.layers import Split


class LogProbabilities(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        logits = self.net(x)
        shifted = logits - logits.amax(dim=1, keepdim=True).detach()
        return shifted - shifted.exp().sum(dim=1, keepdim=True).log()


def fake_quantise(hidden):
    stepped = torch.round(hidden * 256) / 256
    return hidden + (stepped - hidden).detach()


class Monitored(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.log = net, {}

    def forward(self, x):
        self.log["brightness"] = x.mean().item()
        logits = self.net(x)
        with torch.no_grad():
            self.log["classes"] = np.bincount(logits.argmax(dim=1).cpu().numpy(), minlength=10)
        return logits


class _Bend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, image):
        ctx.save_for_backward(image)
        return torch.from_numpy(1.2 * np.sin(image.numpy(force=True))).to(image)

    @staticmethod
    def backward(ctx, upstream):
        (image,) = ctx.saved_tensors
        return upstream * 1.2 * image.cos()


def bend(x):
    return _Bend.apply(x)


def fixed_pattern(x):
    pattern = torch.randn(28, 28, generator=torch.Generator().manual_seed(1))
    return F.dropout(x + 0.02 * pattern.to(x), 0.5, training=False)


def _compress(tile):
    return tile.sign() * torch.log1p(tile.abs()) * 1.2


def compress_in_threads(x):
    with ThreadPoolExecutor(2) as pool:
        return 0.5 + torch.cat(list(pool.map(_compress, (x - 0.5001).chunk(2, dim=2))), dim=2)


def harmless_detach():
    return LogProbabilities(robust()).eval()


def straight_through():
    return Split(robust(), fake_quantise).eval()


def logging_only():
    return Monitored(plain()).eval()


def wrapped_numpy():
    return Classifier(bend, robust()).eval()


def seeded_noise():
    return Classifier(fixed_pattern, plain()).eval()


def smooth_threads():
    return Classifier(compress_in_threads, robust()).eval()


MODELS = (harmless_detach, straight_through, logging_only, wrapped_numpy, seeded_noise, smooth_threads)
