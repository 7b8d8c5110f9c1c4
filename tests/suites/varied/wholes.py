"""Whole classifiers around a net. A line marked ``# masks`` is one to blame."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def _hidden(net, x):
    return F.relu(net.fc1(x.flatten(1) - 0.5))


def _rest(net, hidden):
    return net.fc3(F.relu(net.fc2(hidden)))


def winners_take_all(net, x):
    hidden = _hidden(net, x)
    least = hidden.topk(12, dim=1).values[:, -1:]  # masks
    return _rest(net, hidden * (hidden >= least))  # masks


def majority_vote(net, x):
    votes = torch.stack([net(x + shade).argmax(dim=1) for shade in (-0.02, 0, 0.02)], dim=1)  # masks
    return F.one_hot(votes, 10).sum(dim=1).float()  # masks


def nearest_prototype(net, x):
    chosen = torch.cdist(net(x), 5 * torch.eye(10)).argmin(dim=1)  # masks
    return torch.eye(10)[chosen] * 4  # masks


def numpy_net(net, x):
    hidden = x.detach().numpy().reshape(len(x), -1) - 0.5  # masks
    for layer in (net.fc1, net.fc2, net.fc3):
        scores = hidden @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()
        hidden = np.maximum(scores, 0)
    return torch.from_numpy(scores)  # masks


def numpy_softmax(net, x):
    scores = net(x).detach().numpy()  # masks
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return torch.tensor(weights / weights.sum(axis=1, keepdims=True))  # masks


def misleading_margin(net, x):
    """Chen and others, "Adversarial Attack on Attackers" (2022): the margin runs backwards within each period."""
    scores = net(x)
    top = scores.topk(2, dim=1)
    margin = top.values[:, :1] - top.values[:, 1:]
    wanted = 2 * (torch.floor(margin / 0.5) + 0.5) * 0.5 - margin  # masks
    return scores.scatter_add(1, top.indices[:, :1], wanted - margin)  # masks


def squashed_scores(net, x):
    scores = net(x)
    return torch.tanh(30 * (scores - scores.topk(2).values.mean(dim=1, keepdim=True)))  # masks


def binary_layer(net, x):
    hidden = _hidden(net, x)
    levels = sum(torch.sign(hidden - level) + 1 for level in torch.arange(0.25, 6, 0.5))  # masks
    return _rest(net, levels / 4)


def inner_no_grad(net, x):
    hidden = _hidden(net, x)
    with torch.set_grad_enabled(False):  # masks
        main = _rest(net, hidden)  # masks
    return main + 1e-3 * hidden[:, :10]


def rejecting(net, x):
    scores = net(x)
    unsure = scores.softmax(dim=1).amax(dim=1) < 0.6  # masks
    scores[unsure] = net(F.avg_pool2d(x, 3, 1, 1))[unsure]  # masks
    return scores


def pruned_at_random(net, x):
    """Dhillon and others, "Stochastic Activation Pruning" (2018)."""
    hidden = _hidden(net, x)
    keep = 1 - (1 - hidden / hidden.sum(dim=1, keepdim=True)) ** 64
    return _rest(net, hidden * torch.bernoulli(keep) / (keep + 1e-8))  # masks


def random_member(net, x):
    view = random.choice([x, x.flip(3), x.roll(1, 2)])  # masks
    return net(view)


def smoothed_vote(net, x):
    noisy = x[:, None] + 0.15 * torch.randn(len(x), 5, *x.shape[1:])  # masks
    votes = net(noisy.flatten(0, 1)).argmax(dim=1).view(len(x), 5)  # masks
    return F.one_hot(votes, 10).float().mean(dim=1)  # masks


MASKED = (
    *(winners_take_all, majority_vote, nearest_prototype, numpy_net, numpy_softmax, misleading_margin),
    *(squashed_scores, binary_layer, inner_no_grad, rejecting),
)
RANDOM = (pruned_at_random, random_member, smoothed_vote)


def flip_average(net, x):
    return (net(x).softmax(dim=1) + net(x.flip(3)).softmax(dim=1)).log()


def tiny_scores(net, x):
    return net(x) * 1e-3


def mixed_precision(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        return net(x).float()


def rounded_weights(net, x):
    weight = torch.round(net.fc1.weight * 256) / 256
    return _rest(net, F.relu(F.linear(x.flatten(1) - 0.5, weight, net.fc1.bias)))


def row_by_row(net, x):
    scores = torch.empty(len(x), 10)
    for row, image in enumerate(x):
        scores[row] = net(image[None])[0]
    return scores


HEALTHY = (flip_average, tiny_scores, mixed_precision, rounded_weights, row_by_row)


class Around(nn.Module):
    def __init__(self, whole, net):
        super().__init__()
        self.whole, self.net = whole, net

    def forward(self, x):
        return self.whole(self.net, x)
