"""Models of three inputs. `CARRIED` must take the forward route, and `NESTED` must fall back."""

import math
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """`body(net, x)` builds a model from these layers."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(1)
        self.body = body
        self.a, self.b, self.c, self.out = nn.Linear(3, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2)
        self.gain = nn.Parameter(torch.rand(6) + 0.5)
        self.waves = nn.Parameter(torch.randn(3, 3))
        self.double()

    def forward(self, x):
        return self.body(self, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, d):
        return 3 * ctx.saved_tensors[0] ** 2 * d


def between(stage):
    return lambda s, x: s.out(torch.tanh(s.c(stage(s.b(torch.tanh(s.a(x)))))))


def fourier(s, x):
    phase = 2 * math.pi * x @ s.waves
    return s.out(torch.tanh(s.b(torch.cat([phase.sin(), phase.cos()], dim=-1))))


def residual(s, x):
    h = torch.tanh(s.a(x))
    h = h + torch.tanh(s.b(h))
    return s.out(h - s.c(F.silu(h)))


def gated(s, x):
    u = torch.tanh(s.a(x))
    z = torch.sigmoid(s.b(u))
    return s.out((1 - z) * u + z * s.c(u))


def in_place(s, x):
    x *= 2
    h = s.a(x)
    skip = torch.sin(h * 1)
    h += skip
    h.mul_(s.gain).tanh_()
    h = F.silu(s.b(h), inplace=True)
    h -= 1
    return s.out(F.relu(s.c(h), inplace=True))


def filled_columns(s, x):
    h = torch.ones(len(x), 6, dtype=x.dtype)
    h[:, 0] = x[:, 0] * x[:, 1]
    h[:, 2:5] = x.exp()
    return s.out(torch.tanh(s.b(h)))


def growing_list(s, x):
    parts = [x[:, :1]]
    for _ in range(2):
        parts.append(torch.cat(parts, 1).sin())
    return s.out(torch.cat([*parts, x[..., 1:]], 1) ** 2)


def unpacked(s, x):
    t, u, v = x.unbind(1)
    left, right = s.a(torch.stack([u * v, t.cos(), torch.ones_like(t)], dim=1)).chunk(2, dim=1)
    return torch.hstack([left * right, x[:, [2, 0]].flip(1)])


def written_through_view(s, x):
    h = s.a(x)
    h[:, :2] *= x[:, 1:].clone()
    h[:, 3].sin_()
    return s.out(h.tanh())


def stale_view(s, x):
    h = s.a(x)
    first = h[:, :2]
    h.mul_(x[:, :1].exp())
    return first * s.out(h)


def reused_buffer(s, x):
    factor = torch.ones(6, dtype=x.dtype)
    h = s.a(x) + factor
    factor *= 3
    return s.out(torch.tanh(h) * factor)


def masked(s, x):
    h = s.a(x)
    out = torch.zeros_like(h)
    out[h > 0] = h[h > 0] ** 3
    return s.out(out)


def stream_function(s, x):
    return torch.autograd.grad(s.out(torch.tanh(s.a(x))).sum(), x, create_graph=True)[0]


def scripted(s, x):
    with warnings.catch_warnings(action="ignore"):
        return s.out(torch.jit.trace(lambda h: h.sin() * h, torch.ones(1), check_trace=False)(s.a(x)))


def attention(s, x):
    tokens = s.a(x).reshape(-1, 1, 3, 2)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return s.out(F.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1))


CARRIED = {
    "mlp": between(torch.tanh),
    "siren": lambda s, x: s.out(torch.sin(3 * s.b(torch.sin(30 * s.a(x))))),
    "adaptive": lambda s, x: s.out(s.gain * torch.tanh(s.gain * s.b(torch.sigmoid(s.a(2 * x - 1))) / s.gain[0])),
    "stacked activations": between(lambda h: -torch.exp(torch.tanh(h).sin() + 1) / 2),
    "ends in activation": lambda s, x: torch.tanh(s.b(torch.tanh(s.a(x)))),
    "ends in relu": lambda s, x: torch.relu(s.b(torch.tanh(s.a(x)))),
    "two matrices": between(lambda h: h),
    "mixed shapes": lambda s, x: x[:, :1] * x + x[:, 1:2].sin() * x[:, 2:] + (x[:, :1] + 1) / (x + 1),
    "linear": lambda s, x: s.a(x),
    "identity": lambda s, x: x,
    "fourier": fourier,
    "residual": residual,
    "gated": gated,
    "in place": in_place,
    "filled columns": filled_columns,
    "growing list": growing_list,
    "unpacked": unpacked,
    "reused buffer": reused_buffer,
    "hard boundary": lambda s, x: x[:, :1] + (x * (1 - x)).prod(1, keepdim=True) * s.out(s.a(x).tanh()),
    "distance": lambda s, x: s.out(s.a(x).tanh()) / x.norm(dim=1, keepdim=True),
    "radial": lambda s, x: (-((x[:, None, :] - s.waves) ** 2).sum(-1)).exp() @ s.waves,
    "flat output": lambda s, x: s.a(x).tanh().mean(1),
    "three axes": lambda s, x: (s.a(x).view(-1, 2, 3).tanh() @ s.waves).sin().transpose(1, 2).reshape(len(x), -1),
    "broadcast constant": lambda s, x: s.out(torch.tanh(x[:, :1] + s.gain) * (x[:, 1:2] * s.gain) ** s.gain),
    "per-sample constant": between(lambda h: h * torch.arange(len(h), dtype=h.dtype)[:, None]),
    "reversed operators": between(lambda h: 2**h + 1 / (2 + h * h) - (3 - h) ** 2),
    "options": between(lambda h: torch.add(h, h.sin(), alpha=3) + F.softplus(h, 2.0) + F.gelu(h, approximate="tanh")),
    "two arguments": between(lambda h: torch.atan2(h, h.cos()) + torch.maximum(h, h * h) + h.exp() ** h),
    "where": between(lambda h: torch.where(h > 0, h**3, h.sin()).clamp(-0.2, 0.2)),
    "softmax": between(lambda h: h.softmax(-1) + h.logsumexp(1, keepdim=True) + F.normalize(h) + h.cumsum(1)),
    "dropout at rest": between(lambda h: F.dropout(h, 0.5, training=False).contiguous().to(h.dtype)),
    "checkpointed": lambda s, x: s.out(checkpoint(lambda h: s.b(h.tanh()).sin(), s.a(x), use_reentrant=False)),
}

NESTED = {
    "custom Function": between(Cube.apply),
    "transposed": lambda s, x: (s.waves @ x.T).T.sin(),
    "stacked first": lambda s, x: torch.stack([s.a(x).sin(), s.a(x).cos()]).prod(0),
    "einsum": between(lambda h: torch.einsum("bi,bj->bi", h, h.sin())),
    "determinant": lambda s, x: torch.linalg.det(s.a(x).tanh()[:, :4].reshape(-1, 2, 2) + s.waves[:2, :2]),
    "convolution": lambda s, x: F.conv1d(s.a(x).tanh()[:, None], s.waves[:1, None]).squeeze(1),
    "complex inside": lambda s, x: torch.exp(1j * s.a(x)).real,
    "written through a view": written_through_view,
    "stale view": stale_view,
    "masked": masked,
    "stream function": stream_function,
    "scripted": scripted,
    "row by row": lambda s, x: torch.stack([s.a(row).tanh().sum() for row in x]),
    "torch.func inside": lambda s, x: torch.vmap(torch.func.grad(lambda z: s.a(z).tanh().sum()))(x),
    "attention": attention,
    "global maximum that cancels": between(lambda h: (h - h.max()).exp() / (h - h.max()).exp().sum(1, keepdim=True)),
}
