"""Normalisation inside the model, so that eps stays in the data's own units."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from gradsight.errors import GradsightError


class Normalized(nn.Module):
    """``model((x - mean) / std)``, with one mean and deviation for each channel, or one for all."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: Callable[..., Any], mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        if not len(mean) or not len(std) or (len(mean) != len(std) and 1 not in (len(mean), len(std))):
            raise GradsightError(f"Cannot normalise with {len(mean)} means and {len(std)} deviations.")
        if not all(map(math.isfinite, [*mean, *std])) or min(std) <= 0:
            raise GradsightError(f"Cannot normalise with mean {mean} and std {std}: use finite values, and std > 0.")
        self.model = model
        self.training = getattr(model, "training", False)
        self.register_buffer("mean", torch.tensor([float(value) for value in mean]), persistent=False)
        self.register_buffer("std", torch.tensor([float(value) for value in std]), persistent=False)

    def forward(self, x: torch.Tensor) -> Any:
        channels = max(len(self.mean), len(self.std))
        if channels in (1, x.shape[1]):
            shape = (-1, *[1] * (x.ndim - 2))
        elif channels == x.shape[-1]:
            shape = (-1,)
        else:
            raise GradsightError(
                f"The normalisation has {channels} channels, and the input has shape {tuple(x.shape)}. "
                "Give one value, or one for each channel."
            )
        mean, std = (values.to(x.device, x.dtype).view(shape) for values in (self.mean, self.std))
        return self.model((x - mean) / std)


def parse_normalize(mean: str, std: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The two values of ``--normalize``, each like ``0.5`` or ``0.485,0.456,0.406``."""
    return _numbers(mean), _numbers(std)


def _numbers(text: str) -> tuple[float, ...]:
    problem = f"--normalize takes numbers such as 0.5 or 0.485,0.456,0.406, not {text!r}."
    if re.fullmatch(r"\s*0,\d+\s*", text):  # a decimal comma
        raise GradsightError(problem)
    try:
        return tuple(float(part) for part in re.split(r"[,\s]+", text.strip("()[], ")))
    except ValueError:
        raise GradsightError(problem) from None
