"""The set of inputs that an attacker may choose from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradsight.errors import GradsightError

Norm = Literal["Linf", "L2"]
Bounds = tuple[float | Tensor, float | Tensor]


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value per example so that it broadcasts against the batch `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def lengths(batch: Tensor) -> Tensor:
    return per_example(batch.flatten(1).norm(dim=1), batch)


@dataclass(frozen=True)
class Threat:
    """A ball of radius `eps` around each input, cut to `bounds` (numbers, or tensors that broadcast to one input)."""

    eps: float
    norm: Norm = "Linf"
    bounds: Bounds = (0.0, 1.0)

    def __post_init__(self) -> None:
        if self.norm not in ("Linf", "L2"):
            raise GradsightError(f"norm must be 'Linf' or 'L2', not {self.norm!r}.")
        if not (math.isfinite(self.eps) and self.eps >= 0):
            raise GradsightError(f"eps must be a finite number, zero or more, not {self.eps!r}.")

    def limits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        low, high = (torch.as_tensor(bound, dtype=x.dtype, device=x.device) for bound in self.bounds)
        return low, high

    def box(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value that each element can take."""
        low, high = self.limits(x)
        return torch.maximum(x - self.eps, low), torch.minimum(x + self.eps, high)

    def projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The map that takes a candidate for each input into the allowed set."""
        if self.norm == "Linf":
            least, greatest = self.box(x)
            return lambda candidate: candidate.clamp(least, greatest)
        low, high = self.limits(x)

        def shrink(candidate: Tensor) -> Tensor:
            # Clipping first spends none of the radius on values outside the bounds.
            offset = candidate.clamp(low, high) - x
            return (x + offset * (self.eps / lengths(offset).clamp_min(1e-30)).clamp_max(1)).clamp(low, high)

        return shrink

    def project(self, candidate: Tensor, x: Tensor) -> Tensor:
        return self.projector(x)(candidate)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of unit norm that follows `gradient` furthest."""
        if self.norm == "Linf":
            return gradient.sign()
        peak = per_example(gradient.flatten(1).abs().amax(dim=1), gradient)
        scaled = gradient / peak.clamp_min(torch.finfo(gradient.dtype).tiny)  # squares of tiny gradients underflow
        return scaled / lengths(scaled).clamp_min(1e-12)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """A random allowed point for each input."""
        if self.norm == "Linf":
            offset = 2 * torch.rand(x.shape, generator=generator).to(x) - 1
        else:
            offset = self.steepest(torch.randn(x.shape, generator=generator).to(x))
        return self.project(x + self.eps * offset, x)
