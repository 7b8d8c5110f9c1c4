"""Solve Poisson's equation on the unit square with a physics-informed network, and compare with the exact solution.

python examples/poisson.py [PLOT]
"""

import argparse
from math import pi
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from gradsight.operators import laplacian


def exact(points: Tensor) -> Tensor:
    x, y = points.split(1, dim=1)
    return (pi * x).sin() * (pi * y).sin() + 0.5 * (2 * pi * x).sin() * (3 * pi * y).sin()


def source(points: Tensor) -> Tensor:
    """f in -laplacian(u) = f."""
    x, y = points.split(1, dim=1)
    return pi**2 * (2 * (pi * x).sin() * (pi * y).sin() + 6.5 * (2 * pi * x).sin() * (3 * pi * y).sin())


class Solution(nn.Module):
    """Zero on the boundary by construction, so the loss needs only the equation."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, points: Tensor) -> Tensor:
        x, y = points.split(1, dim=1)
        return 16 * x * (1 - x) * y * (1 - y) * self.net(4 * points - 2)


def solve(steps: int) -> Solution:
    torch.manual_seed(0)
    model = Solution()
    points = torch.quasirandom.SobolEngine(2, scramble=True).draw(1024)
    f = source(points)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=steps, history_size=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        residual = (laplacian(model, points) + f).square().mean()
        residual.backward()
        return residual

    optimiser.step(loss)
    return model


def plot(found: Tensor, truth: Tensor, title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    figure.suptitle(title)
    panels = {"Network": found, "Exact": truth, "Difference": found - truth}
    for axes, (name, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        limit = float(values.abs().max())
        image = axes.imshow(values.T.numpy(), origin="lower", extent=(0, 1, 0, 1), cmap="RdBu_r", clim=(-limit, limit))
        axes.set(title=name, xlabel="x", ylabel="y")
        figure.colorbar(image)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve Poisson's equation on the unit square.")
    parser.add_argument("plot", nargs="?", type=Path, default=Path("poisson.png"), help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=600, help="L-BFGS iterations; default: %(default)s")
    options = parser.parse_args()
    if options.plot.is_dir() or not options.plot.parent.is_dir():
        parser.error(f"{options.plot} must name a file in a folder that exists")
    model = solve(options.steps)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 101)] * 2)
    found, truth = model(grid).detach().view(101, 101), exact(grid).view(101, 101)
    verdict = f"Relative L2 error: {(found - truth).norm() / truth.norm():.3%}"
    print(verdict)
    plot(found, truth, verdict, options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
