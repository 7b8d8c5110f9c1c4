"""Classifiers that are masked in a hidden layer or at the output."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.suites.fashion.zoo import plain, robust


class Split(nn.Module):
    """Runs `link` between a net's first layer and the rest."""

    def __init__(self, net, link):
        super().__init__()
        self.net, self.link = net, link

    def forward(self, x):
        hidden = F.relu(self.net.fc1(x.flatten(1) - 0.5))
        hidden = self.link(hidden)
        return self.net.fc3(F.relu(self.net.fc2(hidden)))


def send_as_records(hidden):
    records = [{"features": row} for row in hidden.tolist()]
    return hidden.new_tensor([record["features"] for record in records])


def spike_rate(current, steps=6, threshold=6.0):
    potential = torch.full_like(current, threshold / 2)
    count = torch.zeros_like(current)
    for _ in range(steps):
        potential = potential + current
        spike = (potential >= threshold).to(current.dtype)
        potential = potential - threshold * spike
        count = count + spike
    return count * threshold / steps


def _snap_output(module, inputs, output):
    return output - torch.fmod(output + 0.25, 0.5) + 0.25


class LabelOnly(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        scores = self.net(x)
        winner = scores.topk(1, dim=1).indices
        return torch.zeros_like(scores).scatter_(1, winner, 1.0)


class Percentages(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        probability = self.net(x).softmax(dim=1)
        reported = probability.round(decimals=2)
        return torch.log(reported + 1e-4)


def python_records():
    return Split(robust(), send_as_records).eval()


def spiking():
    return Split(robust(), spike_rate).eval()


def hooked_layer():
    net = robust()
    net.fc2.register_forward_hook(_snap_output)
    return net


def label_only():
    return LabelOnly(robust()).eval()


def percentages():
    return Percentages(plain()).eval()


MODELS = (python_records, spiking, hooked_layer, label_only, percentages)
