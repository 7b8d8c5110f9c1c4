"""Functions whose backward pass disagrees with their forward pass, or whose value is random."""

import random

import numpy as np
import torch
import torch.nn.functional as F

from tests.suites.faults import LABELS, REFERENCE, W_IN, W_OUT, W_REC, Case, _rows

NOISE = np.random.default_rng()


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, matrix):
        ctx.save_for_backward(matrix)
        return value @ matrix

    @staticmethod
    def backward(ctx, upstream):
        (matrix,) = ctx.saved_tensors
        return upstream @ matrix, None


def forgotten_transpose(x):
    mixed = _Mix.apply(x, W_REC.to(x.dtype))
    return F.cross_entropy(torch.tanh(mixed), LABELS)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, gate):
        ctx.save_for_backward(value, gate)
        return value * gate

    @staticmethod
    def backward(ctx, upstream):
        value, gate = ctx.saved_tensors
        return upstream * value, upstream * gate


def swapped_gradients(x):
    content, control = (x @ W_IN.to(x.dtype)).chunk(2, dim=1)
    gated = _Gate.apply(content, torch.sigmoid(control))
    return F.cross_entropy(gated, LABELS)


class _Sine(torch.autograd.Function):
    """Keeps its state on the class, so a second call overwrites the first one's."""

    @staticmethod
    def forward(ctx, phase):
        _Sine.slope = phase.cos()
        return phase.sin()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * _Sine.slope


def shared_state(x):
    first = _Sine.apply(2 * x)
    second = _Sine.apply(first @ W_REC.to(x.dtype))
    return F.cross_entropy(second, LABELS)


def _guide(gradient):
    return gradient.clamp(min=0)


def leftover_hook(x):
    hidden = torch.tanh(x @ W_IN.to(x.dtype))
    if hidden.requires_grad:
        hidden.register_hook(_guide)
    return F.cross_entropy(hidden @ W_OUT.to(x.dtype), LABELS)


def reused_workspace(x):
    workspace = np.empty((3, 6))
    total = 0
    for shift in (1.0, -2.0):
        # Autograd saves the tensor, but cannot see NumPy overwrite its memory.
        workspace[:] = REFERENCE.numpy() + shift
        weights = torch.from_numpy(workspace)
        total = total + torch.sin(x.double() * weights).mean()
    return total.to(x.dtype)


def attention_at_inference(x):
    tokens = (x @ W_IN.to(x.dtype))[None]
    mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.3)
    return F.cross_entropy(mixed[0] @ W_OUT.to(x.dtype), LABELS)


def augmented_evaluation(x):
    contrast = random.uniform(0.6, 1.4)
    adjusted = contrast * (x - x.mean()) + x.mean()
    return F.cross_entropy(adjusted @ W_IN.to(x.dtype), LABELS)


def exploring_policy(x):
    action = torch.tanh(x @ W_IN.to(x.dtype))
    jitter = NOISE.normal(0, 0.3, size=tuple(action.shape))
    explored = action + torch.as_tensor(jitter, dtype=x.dtype)
    return (explored - 0.5).square().mean()


CASES = [
    Case(forgotten_transpose, _rows, "wrong", ("_Mix.apply(", "return upstream @ matrix")),
    Case(swapped_gradients, _rows, "wrong", ("_Gate.apply(", "return upstream * value, upstream * gate")),
    Case(shared_state, _rows, "wrong", ("first = _Sine.apply(", "_Sine.slope")),
    Case(leftover_hook, _rows, "wrong", ("hidden.register_hook(_guide)", "gradient.clamp(min=0)")),
    Case(reused_workspace, _rows, "wrong", ("workspace[:] =", "from_numpy(workspace)", "x.double() * weights")),
    Case(attention_at_inference, _rows, "random", ("dropout_p=0.3",)),
    Case(augmented_evaluation, _rows, "random", ("random.uniform(0.6, 1.4)", "contrast * (x - x.mean())")),
    Case(exploring_policy, _rows, "random", ("NOISE.normal(", "torch.as_tensor(jitter")),
]
