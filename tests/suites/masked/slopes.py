"""Classifiers whose graph is whole, but whose gradient vanishes, shatters, lies or is drawn at random."""

import random

import numpy as np
import torch
from torch import nn

from tests.suites.fashion.zoo import Classifier, plain, robust


def steep_stairs(x, sharpness=5000.0):
    edges = torch.tensor([0.125, 0.375, 0.625, 0.875], device=x.device)
    risen = torch.tanh(sharpness * (x - edges.view(1, 4, 1, 1)))
    return 0.5 + 0.5 * risen.mean(dim=1, keepdim=True)


def ripple(x):
    return x + 0.002 * torch.sin(20000 * x)


def poison(x):
    """The branch that is never taken still sends NaN backwards."""
    overexposed = 1 + (x - 1.5).sqrt()
    return torch.where(x > 1.5, overexposed, x)


class _Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, image):
        return 0.5 * (image + image.roll(1, dims=3))

    @staticmethod
    def backward(ctx, upstream):
        return 0.5 * (upstream - upstream.roll(-1, dims=3))


def smear(x):
    return _Shift.apply(x)


def _keep_positive(module, input_gradients, output_gradients):
    return tuple(None if gradient is None else gradient.abs() for gradient in input_gradients)


def random_shift(x):
    down = random.randint(-2, 2)
    right = random.randint(-2, 2)
    return x.roll((down, right), dims=(2, 3))


class RateCoder(nn.Module):
    """Each pixel becomes the mean of two coin flips, from a generator that no global seed reaches."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()
        self.generator.seed()

    def forward(self, x):
        chance = x.clamp(0, 1).expand(-1, 2, -1, -1)
        flips = torch.bernoulli(chance, generator=self.generator)
        return flips.mean(dim=1, keepdim=True)


def drop_pixels(x, keep=0.12):
    alive = np.random.default_rng().random(x.shape, dtype=np.float32) < keep
    mask = torch.from_numpy(alive).to(x)
    return 0.3 + (x - 0.3) * mask / keep


def steep_tanh():
    return Classifier(steep_stairs, robust()).eval()


def shattered():
    return Classifier(ripple, robust()).eval()


def nan_branch():
    return Classifier(poison, robust()).eval()


def wrong_backward():
    return Classifier(smear, robust()).eval()


def backward_hook():
    net = robust()
    net.fc2.register_full_backward_hook(_keep_positive)
    return net


def python_random():
    return Classifier(random_shift, plain()).eval()


def private_generator():
    return nn.Sequential(RateCoder(), robust()).eval()


def fresh_generator():
    return Classifier(drop_pixels, plain()).eval()


MODELS = (
    steep_tanh,
    shattered,
    nan_branch,
    wrong_backward,
    backward_hook,
    python_random,
    private_generator,
    fresh_generator,
)
