"""Classifiers as they are exported, served and hardened. A line marked ``# masks`` is one to blame."""

import asyncio
import json
import queue
import struct
import threading
from multiprocessing.pool import ThreadPool

import numpy as np
import torch
import torch.nn.functional as F
from scipy import optimize, signal
from torch import nn

from tests.suites.varied.wholes import _hidden, _rest


def _levels(x):
    return torch.round(x * 6) / 6  # masks


def thread_pool(net, x):
    with ThreadPool(2) as pool:
        return net(torch.cat(pool.map(_levels, x.chunk(2, dim=2)), dim=2))


class _Server:
    """A worker thread that is older than the audit."""

    def __init__(self):
        self.requests, self.replies, self.thread = queue.Queue(), queue.Queue(), None

    def serve(self):
        while True:
            self.replies.put(_levels(self.requests.get()))

    def ask(self, x):
        if self.thread is None:
            self.thread = threading.Thread(target=self.serve, daemon=True)
            self.thread.start()
        self.requests.put(x)  # masks
        return self.replies.get()  # masks


_SERVER = _Server()


def standing_worker(net, x):
    return net(_SERVER.ask(x))  # masks


def in_event_loop(net, x):
    async def both():
        return await asyncio.gather(*(asyncio.to_thread(_levels, half) for half in x.chunk(2, dim=3)))

    return net(torch.cat(asyncio.run(both()), dim=3))


def through_json(net, x):
    request = json.dumps((x * 15).round().int().flatten(1).tolist())  # masks
    return net(torch.tensor(json.loads(request)).view_as(x) / 15)  # masks


def through_bytes(net, x):
    payload = (x.detach() * 31).to(torch.uint8).permute(2, 3, 0, 1).contiguous().numpy().tobytes()  # masks
    decoded = torch.frombuffer(bytearray(payload), dtype=torch.uint8)  # masks
    return net(decoded.view(28, 28, len(x), 1).permute(2, 3, 0, 1) / 31)


def packed_scores(net, x):
    packed = struct.pack(f"{10 * len(x)}e", *net(x).flatten().tolist())  # masks
    return torch.tensor(struct.unpack(f"{10 * len(x)}e", packed)).view(-1, 10)  # masks


def wiener_rows(net, x):
    rows = x.detach().numpy().reshape(-1, 28)  # masks
    smooth = signal.savgol_filter(rows, 5, 3, axis=1)
    return net(torch.from_numpy(smooth.astype(np.float32)).reshape(x.shape))  # masks


def solved_outside(net, x):
    target = x.detach().double().numpy().ravel()  # masks

    def cost(flat):
        steps = np.diff(flat)
        pull = np.diff(steps, prepend=0, append=0)
        return ((flat - target) ** 2).sum() + 0.1 * (steps**2).sum(), 2 * (flat - target) - 0.2 * pull

    best = optimize.minimize(cost, target, jac=True, method="CG", options={"maxiter": 2}).x
    return net(torch.tensor(best, dtype=x.dtype).view_as(x))  # masks


def patch_dictionary(net, x):
    atoms = torch.cartesian_prod(*[torch.linspace(0, 1, 5)] * 2)
    pairs = x.reshape(-1, 2)
    return net(atoms[torch.cdist(pairs, atoms).argmin(dim=1)].view_as(x))  # masks


def dithered(net, x):
    columns, error = [], 0
    for column in x.unbind(dim=3):
        wanted = column + error
        columns.append((wanted * 5 + 0.5).floor().clamp(0, 5) / 5)  # masks
        error = wanted - columns[-1]
    return net(torch.stack(columns, dim=3))


def stochastic_rounding(net, x):
    low = (x * 4).floor()  # masks
    return net((low + (torch.rand_like(x) < x * 4 - low)) / 4)  # masks


def deflected(net, x):
    """Prakash and others, "Deflecting Adversarial Attacks with Pixel Deflection" (2018)."""
    x = x.clone()
    rows, columns = torch.randint(1, 27, (2, 60))  # masks
    shifts = torch.randint(-1, 2, (2, 60))  # masks
    x[:, :, rows, columns] = x[:, :, rows + shifts[0], columns + shifts[1]]
    return net(x)


def noisy_scores(net, x):
    return net(x) + torch.distributions.Laplace(0.0, 0.3).sample((len(x), 10))  # masks


def logarithmic_activations(net, x):
    hidden = _hidden(net, x)
    return _rest(net, torch.exp2(torch.log2(hidden + 1e-3).round()))  # masks


def shared_exponent(net, x):
    mantissa, exponent = torch.frexp(_hidden(net, x))
    return _rest(net, torch.ldexp((mantissa * 4).round() / 4, exponent))  # masks


def integer_layer(net, x):
    pixels = ((x.flatten(1) - 0.5) * 64).long()  # masks
    weights = (net.fc1.weight * 512).round().long()
    return _rest(net, F.relu((pixels @ weights.T) / (64 * 512) + net.fc1.bias))


def ranked_scores(net, x):
    return net(x).argsort(dim=1).argsort(dim=1).float()  # masks


def top_three(net, x):
    best = net(x).softmax(dim=1).topk(3)
    return torch.zeros(len(x), 10).scatter(1, best.indices, best.values.mul(20).ceil() / 20)  # masks


def activation_table(net, x):
    table = torch.linspace(-8, 8, 33).relu()
    position = ((net.fc1(x.flatten(1) - 0.5) + 8.25) * 2).clamp(0, 32).to(torch.int32)  # masks
    return _rest(net, table.index_select(0, position.flatten()).view(len(x), -1))  # masks


def purified_by_sign(net, x):
    """Shi, Holtz and Mishne, "Online Adversarial Purification based on Self-Supervision" (2021)."""
    moved = x.detach()  # masks
    for _ in range(2):
        with torch.enable_grad():
            moved = moved.detach().requires_grad_()  # masks
            (slope,) = torch.autograd.grad(net(moved).logsumexp(dim=1).sum(), moved)  # masks
        moved = moved + 0.005 * slope.sign()  # masks
    return net(moved.detach())  # masks


def cached_buffer(net, x):
    buffer = np.empty(x.shape, np.float32)
    torch.from_numpy(buffer).copy_(x.detach())  # masks
    np.clip(np.around(buffer, 1), 0, 1, out=buffer)
    return net(torch.from_numpy(buffer))  # masks


MASKED = (
    *(thread_pool, standing_worker, in_event_loop, through_json, through_bytes, packed_scores, wiener_rows),
    *(solved_outside, patch_dictionary, dithered, logarithmic_activations, shared_exponent, integer_layer),
    *(ranked_scores, top_three, activation_table, purified_by_sign, cached_buffer),
)
RANDOM = (stochastic_rounding, deflected, noisy_scores)


def max_out(net, x):
    before = net.fc1(x.flatten(1) - 0.5)
    both = torch.stack([before, torch.zeros_like(before)], dim=2)
    return _rest(net, both.gather(2, both.argmax(dim=2, keepdim=True))[..., 0])


def rectified_in_place(net, x):
    hidden = net.fc1(x.flatten(1) - 0.5)
    hidden[hidden < 0] = 0
    return _rest(net, hidden)


def trimmed_ensemble(net, x):
    scores = torch.stack([net(x * gain) for gain in (0.9, 0.95, 1.0, 1.05)])
    return scores.sort(dim=0).values[1:3].mean(dim=0)


def unrolled_smoothing(net, x):
    with torch.enable_grad():
        smooth = x if x.requires_grad else x.clone().requires_grad_()
        for _ in range(2):
            (slope,) = torch.autograd.grad(smooth.diff(dim=3).square().sum(), smooth, create_graph=True)
            smooth = smooth - 0.02 * slope
    return net(smooth)


def counting_predictions(net, x):
    scores = net(x)
    net.seen = np.bincount(scores.argmax(dim=1).numpy(), minlength=10)
    return scores.log_softmax(dim=1)


def interpolated_curve(net, x):
    curve, position = torch.linspace(0, 1, 10) ** 1.1, x * 8
    low = position.floor().long()
    return net(torch.lerp(curve[low], curve[low + 1], position - low) * 1.1)


HEALTHY = (max_out, rectified_in_place, trimmed_ensemble, unrolled_smoothing, counting_predictions, interpolated_curve)


class StaticInt8(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.enter, self.leave = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
        spread = nn.Conv2d(1, 1, 3, padding=1, bias=False)
        nn.init.dirac_(spread.weight)
        layers = spread, nn.MaxPool2d(1), nn.Flatten(), net.fc1, nn.ReLU(), net.fc2, nn.ReLU(), net.fc3
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.leave(self.layers(self.enter(x - 0.5)))  # masks
