"""A linear classifier, whose robust accuracy has a closed form, and data for it."""

import os
import signal
from functools import cache
from pathlib import Path

import torch
from torch import nn

import gradsight

EPS = 0.04
SHAPE = (1, 3, 4)


def linear(classes=3):
    generator = torch.Generator().manual_seed(classes)
    layer = nn.Linear(12, classes)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(classes, 12, generator=generator).half())  # exact in every precision tested
        layer.bias.copy_(-0.5 * layer.weight.sum(1).half())
    return nn.Sequential(nn.Flatten(), layer).eval()


def pixels(count=24):
    return torch.randint(256, (count, *SHAPE), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)


def examples(count=24, classes=3):
    """The model gets all right but every eighth."""
    x = pixels(count) / 255
    y = linear(classes)(x).argmax(1)
    y[::8] = (y[::8] + 1) % classes
    return x, y


def survivors(x, y, eps=EPS, classes=3, low=0.0, high=1.0):
    """Which examples no L-inf attack can break: each margin is least at a corner of the box."""
    layer = linear(classes)[1].requires_grad_(False)
    least, most = (x - eps).clamp_min(low).flatten(1), (x + eps).clamp_max(high).flatten(1)
    slopes = layer.weight[y, None] - layer.weight
    corners = torch.where(slopes > 0, least[:, None], most[:, None])
    margins = (slopes * corners).sum(2) + layer.bias[y, None] - layer.bias
    return (margins >= 0).all(1)


class Wrapped(nn.Module):
    """The linear classifier with something done to its input or its output."""

    def __init__(self, after=None, before=None, classes=3):
        super().__init__()
        self.net, self.after, self.before = linear(classes), after, before
        self.eval()

    def forward(self, x):
        logits = self.net(self.before(x) if self.before else x)
        return self.after(logits) if self.after else logits


def quantise(x):
    return torch.round(x * 15) / 15


def masked():
    return Wrapped(before=quantise)


def audit(model, *data, **settings):
    return gradsight.audit(model, *data, **{"eps": EPS, "budget": "quick", **settings})


@cache
def clean_case(classes=3):
    return audit(linear(classes), *examples(classes=classes))


def assert_exact(result, classes=3):
    x, y = examples(classes=classes)
    assert result.robust.bool().tolist() == survivors(x, y, classes=classes).tolist()
    assert result.clean_accuracy == 21 / 24
    assert (result.adversarial.reshape(x.shape) - x).abs().max() <= EPS + 1e-6


def assert_same(result, other):
    assert torch.equal(result.adversarial, other.adversarial)
    for name in ("verdict", "clean_accuracy", "curve", "per_class", "findings", "checks", "passes"):
        assert getattr(result, name) == getattr(other, name), name


def mortal():
    """On its first attempt, the rank that DOOMED_RANK names sends itself SIGNAL once a new batch lies saved in OUT."""
    setting = os.environ.get
    doomed = setting("DOOMED_RANK") == setting("RANK", "0") and setting("TORCHELASTIC_RESTART_COUNT", "0") == "0"

    def saved():
        return len(list(Path(os.environ["OUT"]).glob("unfinished/batch-*"))) if doomed else 0

    at_first = saved()

    def before(x):
        if saved() > at_first:
            signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])
        return x

    return Wrapped(before=before)


def unnormalised():
    return Wrapped(before=lambda x: 0.25 * x + 0.5)


def awkward():
    return Wrapped(lambda z: {"logits": z.softmax(1), "loss": z.sum()}).double().train()


def untrained():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 3))
