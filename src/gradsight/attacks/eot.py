"""Expectation over transformation (Athalye, Engstrom, Ilyas and Kwok, 2018)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsight.errors import GradsightError

Model = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class EOT:
    """A random model, to be attacked on average over `draws` runs.

    The attacks average the loss and its gradient over the draws, and count an example as fooled only when every draw
    is wrong. Called directly, it returns the mean output.
    """

    model: Model
    draws: int = 20

    def __post_init__(self) -> None:
        if self.draws < 1:
            raise GradsightError(f"draws must be 1 or more, not {self.draws}.")

    def __call__(self, x: Tensor) -> Tensor:
        return torch.stack([self.model(x) for _ in range(self.draws)]).mean(dim=0)
