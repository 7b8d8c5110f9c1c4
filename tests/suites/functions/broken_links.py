"""Functions whose graph is cut, wholly or on one path, or whose gradient is flat."""

import math
import statistics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.suites.faults import LABELS, REFERENCE, W_IN, W_OUT, W_REC, Case, _normal, _per_dtype, _rows, _uniform

LEARNER = _per_dtype(20, lambda: nn.Linear(6, 3, bias=False))


def hypernetwork(x):
    generated = torch.tanh(x @ W_REC.to(x.dtype))
    weight = nn.Parameter(generated)
    bias = 0.1 * x.mean(dim=1)
    return F.linear(REFERENCE.to(x.dtype), weight, bias).square().mean()


def learned_temperature(x):
    logits = x @ W_IN.to(x.dtype)
    temperature = math.exp(x[0, 0])
    return F.cross_entropy(logits / temperature, LABELS)


def robust_centring(x):
    scores = torch.tanh(x @ W_IN.to(x.dtype)).flatten()
    centre = statistics.median(scores.tolist())
    return (scores - centre - 0.5).square().mean()


def rank_correlation(x):
    scores = (x @ W_IN.to(x.dtype)).flatten()
    order = scores.argsort()
    ranks = order.argsort().to(x.dtype)
    wanted = torch.arange(24, dtype=x.dtype)
    return (ranks - wanted).square().mean() / 100


def meta_learning_step(x):
    learner = LEARNER[x.dtype]
    adapted = x - 0.1 * torch.tanh(x)
    learner.load_state_dict({"weight": adapted})
    query_loss = learner(REFERENCE.to(x.dtype)).square().mean()
    return query_loss + 0.01 * x.square().sum()


def critic_penalty(x):
    with torch.enable_grad():
        probe = x + torch.zeros_like(x, requires_grad=True)
        score = torch.tanh(probe @ W_IN.to(x.dtype)).sum()
        (slope,) = torch.autograd.grad(score, probe, retain_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    return 0.1 * score + 10 * penalty


def sampled_latent(x):
    posterior = torch.distributions.Normal(x[:, :3], F.softplus(x[:, 3:]))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        latent = posterior.sample()
    reconstruction = (latent @ REFERENCE.to(x.dtype) - 1).square().mean()
    return reconstruction + 0.1 * posterior.mean.square().mean()


def checkpointed_adapter(x):
    def adapter(tokens):
        return torch.tanh(tokens @ x.T)

    # A reentrant checkpoint follows its arguments only, and x arrives through the closure.
    features = checkpoint(adapter, REFERENCE.to(x.dtype), use_reentrant=True)
    return features.sum() + 0.01 * x.square().sum()


def hashing_loss(x):
    embedding = x @ W_IN.to(x.dtype)
    code = embedding.sign()
    similarity = code @ code.T / 8
    return (similarity - torch.eye(3, dtype=x.dtype)).square().mean()


def dead_layer(x):
    drive = 0.2 * (x @ W_IN.to(x.dtype)) - 3
    alive = F.relu(drive)
    return F.cross_entropy(alive @ W_OUT.to(x.dtype), LABELS)


def sequence_likelihood(x):
    token_probability = torch.sigmoid(x - 2)
    joint = token_probability.prod()
    floored = torch.maximum(joint, torch.tensor(1e-7, dtype=x.dtype))
    return -floored.log()


def grid_cell_loss(x):
    position = 40 * x
    cell = torch.div(position, 8, rounding_mode="floor")
    centre = 8 * cell + 4
    return (centre - 10).square().mean() / 100


CASES = [
    Case(hypernetwork, _rows, "cut", ("nn.Parameter(generated)",)),
    Case(learned_temperature, _rows, "cut", ("math.exp(x[0, 0])",)),
    Case(robust_centring, _rows, "cut", ("scores.tolist()",)),
    Case(rank_correlation, _rows, "cut", ("scores.argsort()",)),
    Case(meta_learning_step, _rows, "cut", ("learner.load_state_dict(", "param.copy_(input_param)")),
    Case(critic_penalty, _rows, "cut", ("torch.autograd.grad(score, probe",)),
    Case(sampled_latent, _rows, "cut", ("posterior.sample()", "torch.normal(self.loc")),
    Case(checkpointed_adapter, _rows, "cut", ("checkpoint(adapter,", "torch.tanh(tokens @ x.T)")),
    Case(hashing_loss, _rows, "flat", ("embedding.sign()",)),
    Case(dead_layer, _rows, "flat", ("F.relu(drive)",)),
    Case(sequence_likelihood, lambda: 0.5 * _normal(21, 3, 6), "flat", ("torch.maximum(joint",)),
    Case(grid_cell_loss, lambda: _uniform(22, 3, 6), "flat", ('rounding_mode="floor"',)),
]
