"""Small programs of two (3, 4) tensors, and small models. Plain PyTorch gives the expected results."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

ROWS = torch.tensor([2, 0, 2])


def written(a, b):
    c = a * 1
    c[0] = b[1]
    c[1, 2] = 0.5
    c += b
    c.mul_(2).sub_(a, alpha=0.25)
    return F.relu(c, inplace=True)


def images(a, b):
    x, weight = torch.cat([a, b, a * b]).reshape(1, 1, 6, 6), torch.stack([a[:, :3], b[:, 1:]]).unsqueeze(1)
    y = F.conv2d(x, weight, b[0, :2], stride=1, padding=1)
    return F.max_pool2d(y, 2) + F.avg_pool2d(y, 2) + F.max_pool2d(y, 3, 2, 1)


PROGRAMS = {
    "operators": lambda a, b: (a + b) * a - b / 4 + (2 - a) * 3 + -b + a**2,
    "division": lambda a, b: a / (b * b + 1) + 1 / (a.abs() + 1),
    "keywords": lambda a, b: torch.add(input=a, other=b, alpha=2) + torch.cat(tensors=[a, b], dim=0)[2:5],
    "matrices": lambda a, b: F.linear(a, weight=b, bias=b[:, 0]) + a @ b.T + torch.addmm(a[:, :3], a, b.t()),
    "views": lambda a, b: a.view(2, 6).permute(1, 0).reshape(3, 4) * b.flatten().unsqueeze(0).view_as(a),
    "indexing": lambda a, b: a[ROWS] * b[1] + a[:, 1:2] + a[..., None, 0] + b[ROWS, ROWS].sum() + a[[1, 0, 1]],
    "lists": lambda a, b: torch.stack([*a.unbind(0), *b.chunk(3)[1]], dim=1) + a.split([1, 2])[0].sum(),
    "moves": lambda a, b: a.flip(0).roll(1, 1).tril() + b.repeat(2, 1)[1:4] + F.pad(a, (1, 0), value=2.0)[:, :4],
    "several": lambda a, b: a.max(dim=1).values + b.min(1)[0] + a.max() + torch.max(a, b).sum(1) + a.amax(1),
    "reductions": lambda a, b: a.sum(0) + b.mean(dim=0) + a.var(0) + a.cumsum(0)[1] + a.prod(0) + b.logsumexp(0),
    "choices": lambda a, b: torch.where(a > b, a, 0.5) + a.clamp(-0.5, 0.5) + b.masked_fill(a < 0, 1) + a * (b > 0),
    "functions": lambda a, b: a.tanh() + torch.sigmoid(b) + a.exp() + (b * b + 1).log().sqrt() + F.gelu(a) + b.sin(),
    "activations": lambda a, b: F.relu(a) + F.leaky_relu(b, 0.1) + F.elu(a) + F.silu(b) + F.relu6(a) + F.softplus(b),
    "softmax": lambda a, b: F.softmax(a, dim=1) * b + a.log_softmax(0),
    "losses": lambda a, b: F.cross_entropy(a, b.softmax(1)) + F.mse_loss(a, b) + F.l1_loss(a, b, reduction="sum"),
    "norms": lambda a, b: F.layer_norm(a, (4,), b[0], b[1]) + F.batch_norm(a, None, None, b[0], b[1], training=True),
    "lengths": lambda a, b: (
        a.norm(dim=1) + b.norm(1) + torch.einsum("ij,kj->ik", a, b).trace() + (+a).double().float()[0, 0]
    ),
    "logistic": lambda a, b: F.binary_cross_entropy_with_logits(a, b.sigmoid()) + reversed(a),
    "joins": lambda a, b: (
        torch.vstack([a, b[0]]) * torch.hstack([a[0], b[1, 0], b[2]])[3:7]
        + torch.column_stack([a, b[:, 0]]).exp()[0, 1:]
    ),
    "local index": lambda a, b: a.index_select(0, ROWS) * torch.gather(b, 0, index=ROWS[:, None]) + a.take(ROWS).sum(),
    "numpy settings": lambda a, b: (
        a.mean(np.int64(0))
        + b.amax((np.int32(0),)) * np.float32(1.5)
        + F.avg_pool2d(a[None], np.int64(2)).sum(dim=np.int64(2))
    ),
    "gates": lambda a, b: (
        F.selu(a) + F.celu(b, 0.5) + F.mish(a) + F.softsign(b) + F.logsigmoid(a) + F.tanhshrink(b) + F.softmin(a, 1)
    ),
    "hard gates": lambda a, b: F.hardswish(a * 3) + F.hardsigmoid(b * 3) + F.prelu(a, b[0]) + F.glu(a).repeat(1, 2),
    "written": written,
    "images": images,
}


def operands(requires_grad=False):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(3, 4, generator=generator).requires_grad_(requires_grad) for _ in range(2)]


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 16), nn.ReLU(), nn.Linear(16, 3))


def lenet():
    stages = [nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3))


def batch(size=6):
    return torch.randn(size, 1, 14, 14), torch.arange(size) % 3


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
