"""A small classifier behind a bit-depth reduction, the feature squeezing of Xu, Evans and Qi (2018)."""

import torch
from torch import nn


def network() -> nn.Sequential:
    """An untrained convolutional net from (N, 1, 28, 28) to 10 logits."""
    return nn.Sequential(
        nn.Conv2d(1, 12, kernel_size=5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(12, 24, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(24 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


class Defended(nn.Module):
    def __init__(self, net: nn.Module, bits: int = 3) -> None:
        super().__init__()
        self.net = net
        self.levels = 2**bits - 1

    def squeeze(self, x: torch.Tensor) -> torch.Tensor:
        return torch.round(x * self.levels) / self.levels

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(self.squeeze(x))
