"""Functions whose gradient saturates, or turns to NaN or infinity."""

import torch
import torch.nn.functional as F

from tests.suites.faults import LABELS, REFERENCE, W_IN, W_OUT, Case, _normal, _rows, _uniform

READINGS = REFERENCE.clone()
READINGS[1, 2] = READINGS[2, 4] = torch.nan


def unscaled_prices(x):
    drive = x @ W_IN.abs().to(x.dtype)
    hidden = torch.tanh(drive)
    return F.cross_entropy(hidden @ W_OUT.to(x.dtype), LABELS)


def cold_attention(x):
    similarity = x @ REFERENCE.to(x.dtype).T
    weights = torch.softmax(similarity / 1e-3, dim=1)
    return (weights @ REFERENCE.to(x.dtype)).square().mean()


def narrow_kernel(x):
    distance = (x[:, None] - REFERENCE.to(x.dtype)).square().sum(dim=2)
    kernel = torch.exp(-distance / (2 * 0.05**2))
    return 1 - kernel.mean()


def negative_elu(x):
    drive = x @ W_IN.to(x.dtype) - 40
    hidden = F.elu(drive)
    return F.cross_entropy(hidden @ W_OUT.to(x.dtype), LABELS)


def sparse_entropy(x):
    share = x / x.sum(dim=1, keepdim=True)
    surprise = share.log()
    return -(share * surprise).nansum()


def handmade_softplus(x):
    drive = 60 * x
    grown = drive.exp()
    smooth = torch.log1p(grown)
    return torch.where(drive > 20, drive, smooth).mean()


def gamma_correction(x):
    exposed = 0.9 * x
    encoded = exposed ** (1 / 2.2)
    return (encoded - 0.5).square().mean()


def whitening(x):
    covariance = x.T @ x
    values, vectors = torch.linalg.eigh(covariance)
    whitener = vectors @ torch.diag(values.rsqrt()) @ vectors.T
    return (whitener @ REFERENCE[:, :2].to(x.dtype)).square().mean()


def missing_readings(x):
    readings = READINGS.to(x.dtype)
    gap = torch.tanh(x) - readings
    squared = gap.square()
    return squared[~readings.isnan()].mean()


def empty_bag_average(x):
    member = torch.tensor([[1.0, 1.0, 0.0], [0.0, 0.0, 0.0], [0.0, 1.0, 1.0]], dtype=x.dtype)
    total = member @ torch.tanh(x)
    average = total / member.sum(dim=1, keepdim=True)
    return torch.nan_to_num(average).square().mean()


def _with_zeros():
    values = 0.1 + _uniform(31, 3, 6)
    values[0, 1] = values[2, 3] = 0.0
    return values


CASES = [
    Case(unscaled_prices, lambda: 20 + 30 * _uniform(30, 3, 6), "saturated", ("torch.tanh(drive)",)),
    Case(cold_attention, lambda: _normal(33, 3, 6), "saturated", ("torch.softmax(similarity / 1e-3",)),
    Case(narrow_kernel, _rows, "saturated", ("torch.exp(-distance",)),
    Case(negative_elu, _rows, "saturated", ("F.elu(drive)",)),
    Case(sparse_entropy, _with_zeros, "nonfinite", ("share.log()", "(share * surprise)")),
    Case(handmade_softplus, lambda: 0.5 + _normal(32, 3, 6), "nonfinite", ("drive.exp()",)),
    Case(gamma_correction, _with_zeros, "nonfinite", ("exposed ** (1 / 2.2)",)),
    Case(whitening, lambda: torch.diag(torch.tensor([1.0, 1.0, 2.0])), "nonfinite", ("torch.linalg.eigh(",)),
    Case(missing_readings, _rows, "nonfinite", ("torch.tanh(x) - readings", "gap.square()")),
    Case(empty_bag_average, _rows, "nonfinite", ("total / member.sum(",)),
]
