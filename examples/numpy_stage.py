"""Differentiate a NumPy denoiser inside PyTorch, and audit a classifier that hides behind it.

python examples/numpy_stage.py
"""

import numpy as np
import torch
from torch import Tensor, nn

import gradsight
from gradsight import demo
from gradsight.source import as_torch


def denoise(images: np.ndarray) -> np.ndarray:
    """Diffusion along the rows that spares edges."""
    images = images.copy()
    for _ in range(3):
        step = images[..., 1:] - images[..., :-1]
        flow = 0.2 * step * np.exp(-4 * step**2)
        images[..., :-1] += flow
        images[..., 1:] -= flow
    return images


class Denoised(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = demo.trained_network()

    def forward(self, x: Tensor) -> Tensor:
        return self.net(torch.from_numpy(denoise(x.detach().cpu().numpy())))


def is_exact_to_second_order() -> bool:
    operation = as_torch(denoise)
    patch = torch.rand(3, 4, dtype=torch.float64, requires_grad=True)
    return torch.autograd.gradcheck(operation, patch) and torch.autograd.gradgradcheck(operation, patch)


def audit(count: int = 100) -> gradsight.AuditResult:
    """The model is audited as it stands: the audit finds the NumPy code and derives it."""
    x, y = demo.test_data()[:count]
    return gradsight.audit(Denoised().eval(), x, y, eps=demo.EPS, budget="quick")


if __name__ == "__main__":
    print(f"as_torch agrees with finite differences to second order: {is_exact_to_second_order()}")
    result = audit()
    print(result, *result.repairs, sep="\n")
