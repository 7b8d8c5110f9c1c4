"""Solve Maxwell's equations between two conducting walls at x = 0 and x = 1, and compare with the exact solution.

With the speed of light as 1, the fields obey dE/dt = dH/dx and dH/dt = dE/dx. They start as two standing waves.

python examples/maxwell_cavity.py [PLOT]
"""

import argparse
from math import pi
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from gradsight.operators import batch_jacobian

MODES = {pi: 1.0, 2 * pi: 0.5}  # the amplitude of each wave number
E, H = 0, 1  # output columns
T, X = 0, 1  # input columns


def exact(points: Tensor) -> Tensor:
    t, x = points.T
    waves = [
        size * torch.stack([(k * x).sin() * (k * t).cos(), (k * x).cos() * (k * t).sin()]) for k, size in MODES.items()
    ]
    return torch.stack(waves).sum(0).T


class Fields(nn.Module):
    """Meets the initial state, and E = 0 on the walls, by construction."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, points: Tensor) -> Tensor:
        t, x = points.split(1, dim=1)
        electric, magnetic = self.net(4 * points - 2).split(1, dim=1)
        initial = sum(size * (k * x).sin() for k, size in MODES.items())
        return torch.cat([initial + 4 * t * x * (1 - x) * electric, t * magnetic], dim=1)


def solve(steps: int) -> Fields:
    torch.manual_seed(0)
    model = Fields()
    points = torch.quasirandom.SobolEngine(2, scramble=True).draw(1024)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=steps, history_size=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        d = batch_jacobian(model, points)
        ampere, faraday = d[:, E, T] - d[:, H, X], d[:, H, T] - d[:, E, X]
        residual = (ampere.square() + faraday.square()).sum()
        residual.backward()
        return residual

    optimiser.step(loss)
    return model


def plot(found: Tensor, truth: Tensor, title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    figure.suptitle(title)
    panels = {"network": found, "exact": truth, "difference": found - truth}
    for row, (field, column) in zip(figure.subplots(2, 3), {"E": E, "H": H}.items(), strict=True):
        for axes, (name, both) in zip(row, panels.items(), strict=True):
            values = both[..., column].numpy()
            limit = abs(values).max()
            image = axes.imshow(values, origin="lower", extent=(0, 1, 0, 1), cmap="RdBu_r", clim=(-limit, limit))
            axes.set(title=f"{field}, {name}", xlabel="x", ylabel="t")
            figure.colorbar(image)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve Maxwell's equations in a one-dimensional cavity.")
    parser.add_argument("plot", nargs="?", type=Path, default=Path("maxwell_cavity.png"), help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=1500, help="L-BFGS iterations; default: %(default)s")
    options = parser.parse_args()
    if options.plot.is_dir() or not options.plot.parent.is_dir():
        parser.error(f"{options.plot} must name a file in a folder that exists")
    model = solve(options.steps)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 101)] * 2)
    found, truth = model(grid).detach().reshape(101, 101, 2), exact(grid).reshape(101, 101, 2)
    errors = (found - truth).norm(dim=(0, 1)) / truth.norm(dim=(0, 1))
    verdict = f"Relative L2 error: {errors[E]:.3%} in E, {errors[H]:.3%} in H"
    print(verdict)
    plot(found, truth, verdict, options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
