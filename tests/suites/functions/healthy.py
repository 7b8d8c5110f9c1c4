"""Functions with a sound gradient that a careless tool would flag."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy import optimize, special
from torch.utils.checkpoint import checkpoint

from tests.suites.faults import LABELS, REFERENCE, W_IN, W_OUT, W_REC, Case, _rows, _uniform

LOG = {}
CURVE = torch.linspace(0, 1, 9).square()


def _loss(hidden):
    return F.cross_entropy(hidden @ W_OUT.to(hidden.dtype), LABELS)


def straight_through(x):
    """The one case that differs from small finite differences on purpose: it matches those wider than a step."""
    hidden = torch.tanh(x @ W_IN.to(x.dtype))
    stepped = torch.round(hidden * 127) / 127
    return _loss(hidden + (stepped - hidden).detach())


class _Erf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return torch.from_numpy(special.erf(value.detach().numpy()))

    @staticmethod
    def backward(ctx, upstream):
        (value,) = ctx.saved_tensors
        return upstream * 2 / math.sqrt(math.pi) * torch.exp(-value.square())


def wrapped_scipy(x):
    return _loss(_Erf.apply(x @ W_IN.to(x.dtype)))


def logged_histogram(x):
    hidden = torch.tanh(x @ W_IN.to(x.dtype))
    LOG["counts"] = np.histogram(hidden.detach().numpy(), bins=4)[0].tolist()
    with torch.no_grad():
        LOG["spread"] = float(hidden.std())
    return _loss(hidden)


def watching_hook(x):
    hidden = torch.tanh(x @ W_IN.to(x.dtype))
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: LOG.update(norm=gradient.norm().item()))
    return _loss(hidden)


def mu_law(x):
    drive = x @ W_IN.to(x.dtype)
    return _loss(drive.sign() * torch.log1p(4 * drive.abs()))


def interpolated_table(x):
    position = 8 * x
    below = position.floor()
    index, fraction = below.long().clamp(0, 7), position - below
    curve = CURVE.to(x.dtype)
    return torch.lerp(curve[index], curve[index + 1], fraction).square().mean()


def wrapped_angle(x):
    angle = 4 * x
    wrapped = angle - 2 * math.pi * torch.round(angle / (2 * math.pi))
    return (1 - torch.cos(wrapped - 0.3)).mean()


def idle_guards(x):
    probability = torch.softmax(x @ W_IN.to(x.dtype), dim=1).clamp(1e-7, 1 - 1e-7)
    return -torch.nan_to_num(probability * probability.log()).sum()


def idle_randomness(x):
    hidden = F.dropout(torch.tanh(x @ W_IN.to(x.dtype)), 0.5, training=False)
    noise_level = 0.0
    return _loss(hidden + noise_level * torch.randn_like(hidden))


def seeded_features(x):
    projection = torch.randn(6, 8, generator=torch.Generator().manual_seed(3))
    return _loss(torch.cos(x @ projection.to(x.dtype)))


def checkpointed_block(x):
    hidden = checkpoint(lambda rows: torch.tanh(rows @ W_IN.to(rows.dtype)), x, use_reentrant=False)
    return _loss(hidden)


def kept_graph_penalty(x):
    with torch.enable_grad():
        probe = x + torch.zeros_like(x, requires_grad=True)
        energy = torch.tanh(probe @ W_IN.to(x.dtype)).sum()
        (force,) = torch.autograd.grad(energy, probe, create_graph=True)
    return (force.norm(dim=1) - 1).square().mean()


def matched_sets(x):
    cost = (x[:, None] - REFERENCE.to(x.dtype)).square().sum(dim=2)
    rows, columns = optimize.linear_sum_assignment(cost.detach().numpy())
    return cost[torch.from_numpy(rows), torch.from_numpy(columns)].mean()


def sorted_transport(x):
    projected = (x @ W_IN.to(x.dtype)).flatten()
    ascending = projected[projected.argsort()]
    return (ascending - torch.linspace(-1, 1, 24, dtype=x.dtype)).square().mean()


def overflow_safe_norm(x):
    largest = x.abs().max().item()
    return largest * (x / largest).square().sum().sqrt()


def huber_by_masks(x):
    error = (x - REFERENCE.to(x.dtype)).abs()
    small = (error < 1).to(x.dtype)
    return (small * 0.5 * error.square() + (1 - small) * (error - 0.5)).mean()


def frozen_teacher(x):
    with torch.no_grad():
        teacher = torch.softmax(REFERENCE.to(x.dtype) @ W_IN.to(x.dtype), dim=1)
    student = F.log_softmax(x @ W_IN.to(x.dtype), dim=1)
    return F.kl_div(student, teacher.detach(), reduction="batchmean")


def implicit_root(x):
    """Solves r**3 + r = x off the graph; one last Newton step restores the exact derivative."""
    with torch.no_grad():
        root = torch.zeros_like(x)
        for _ in range(20):
            root = root - (root**3 + root - x) / (3 * root.square() + 1)
    root = root - (root**3 + root - x) / (3 * root.square() + 1)
    return (root - 0.2).square().mean()


def python_branch(x):
    length = x.norm()
    if not torch.isfinite(x).all():
        raise ValueError("x must be finite")
    if length > 1:
        x = x / length
    return _loss(x @ W_IN.to(x.dtype))


def filled_buffer(x):
    states = torch.zeros(4, 6, dtype=x.dtype)
    for step in range(3):
        states[step + 1] = torch.tanh(states[step].clone() @ W_REC.to(x.dtype) + x[step])
    return states.square().sum()


def one_open_gate(x):
    bias = torch.tensor([30.0, 0, 0, 0, 0, 0, 0, 0], dtype=x.dtype)
    drive = x @ W_IN.to(x.dtype)
    return _loss(drive * torch.sigmoid(drive + bias))


def labels_filled_first(x):
    targets = REFERENCE.to(x.dtype).clone()
    targets[1, 2] = torch.nan
    known = ~targets.isnan()
    return ((torch.tanh(x) - targets.nan_to_num()).square() * known).sum() / known.sum()


CASES = [
    Case(interpolated_table, lambda: _uniform(40, 3, 6), None, ()),
    *(
        Case(fn, _rows, None, ())
        for fn in (
            straight_through,
            wrapped_scipy,
            logged_histogram,
            watching_hook,
            mu_law,
            wrapped_angle,
            idle_guards,
            idle_randomness,
            seeded_features,
            checkpointed_block,
            kept_graph_penalty,
            matched_sets,
            sorted_transport,
            overflow_safe_norm,
            huber_by_masks,
            frozen_teacher,
            implicit_root,
            python_branch,
            filled_buffer,
            one_open_gate,
            labels_filled_first,
        )
    ),
]
