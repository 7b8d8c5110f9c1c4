"""Derivatives found without gradsight: plain nested autograd, and central differences."""

from itertools import pairwise

import torch


def points(batch=5, n=3, seed=0, dtype=torch.float64):
    return 0.2 + 0.7 * torch.rand(batch, n, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def mlp(*widths, activation=torch.nn.Tanh, dtype=torch.float64):
    torch.manual_seed(0)
    layers = []
    for before, after in pairwise(widths):
        layers += [torch.nn.Linear(before, after), activation()]
    return torch.nn.Sequential(*layers[:-1]).to(dtype)


def gradient(total, x):
    found = torch.autograd.grad(total, x, create_graph=True, allow_unused=True)[0] if total.requires_grad else None
    return torch.zeros_like(x) if found is None else found


def looped(model, x):
    """Value (batch, m), Jacobian (batch, m, n) and Hessian (batch, m, n, n)."""
    x = x.detach().requires_grad_()
    y = model(x.clone()).reshape(len(x), -1)
    firsts = [gradient(column.sum(), x) for column in y.T]
    seconds = [torch.stack([gradient(column.sum(), x) for column in first.T], 1) for first in firsts]
    return y, torch.stack(firsts, 1), torch.stack(seconds, 1)


def trace(hessians):
    return hessians.diagonal(0, 2, 3).sum(-1)


def differenced_laplacian(model, x, step=1e-3):
    """A fourth-order stencil. It has a graph to the weights through first derivatives only."""
    stencil = {-2: -1, -1: 16, 0: -30, 1: 16, 2: -1}
    units = torch.eye(x.shape[1], dtype=x.dtype)
    return sum(c * model(x + k * step * unit) for unit in units for k, c in stencil.items()) / (12 * step**2)


def weight_gradient(result, model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    loss = (result - 0.3).square().sum() + 0 * sum(weight.sum() for weight in weights)
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights, retain_graph=True)])
