"""Calls that the shared table has no operation for, in terms of those that it has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from gradsight.chain.composite import COMPOSITES, beside, dims_of, reduce_losses
from gradsight.chain.link import Link
from gradsight.mpc import pair


def _plain_conv2d(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    if x.ndim == 3:
        return F.conv2d(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    if padding == "same":
        rows, columns = ((size - 1) * gap for size, gap in zip(weight.shape[2:], pair(dilation), strict=True))
        x = F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
    result = F.conv2d(x, weight, None, stride, 0 if isinstance(padding, str) else padding, dilation, groups)
    return result if bias is None else result + bias.reshape(-1, 1, 1)


def _along(name: str, x: Any, dim: int, keepdim: bool = False) -> Any:
    """The extreme along `dim`. As in PyTorch, the whole gradient goes to the place that is returned."""
    places = getattr(x.detach(), f"arg{name}")(dim, True)
    chosen = places == beside(x, torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim)))
    values = torch.where(chosen, x, 0).sum(dim, keepdim)
    return getattr(torch.return_types, name)((values, places if keepdim else places.squeeze(dim)))


def _prod(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    factors = list((x.reshape(-1) if dim is None else x).unbind(dim or 0))
    while len(factors) > 1:
        pairs = [a * b for a, b in zip(factors[::2], factors[1::2], strict=False)]
        factors = pairs + factors[2 * len(pairs) :]
    return factors[0].unsqueeze(dim) if keepdim else factors[0]


def _logsumexp(x: Any, dim: Any, keepdim: bool = False) -> Any:
    peak = x.detach().amax(dim, True)
    total = (x - peak).exp().sum(dim, True).log() + peak
    return total if keepdim else total.squeeze(dim)


def _embedding(indices: Any, weight: Any, padding_idx: int | None = None, max_norm: Any = None, **options: Any) -> Any:
    if max_norm is not None or options.get("scale_grad_by_freq") or isinstance(indices, Link):
        return NotImplemented
    rows = weight[indices]
    return rows if padding_idx is None else torch.where((indices == padding_idx).unsqueeze(-1), rows.detach(), rows)


def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, *, ord: Any = None, dtype: Any = None) -> Any:
    p = p if ord is None else ord
    if p not in (1, 2, "fro", None):
        return NotImplemented
    dims = dims_of(x, dim)
    if p == 1:
        return x.abs().sum(dims, keepdim)
    squares = (x * x).sum(dims, keepdim)
    empty = squares == 0  # there the gradient is zero, as in PyTorch
    return torch.where(empty, 0, torch.where(empty, 1, squares).sqrt())


def _logistic_loss(x: Any, target: Any, reduction: str = "mean", **options: Any) -> Any:
    if any(value is not None for value in options.values()):
        return NotImplemented
    peak = x.detach().relu()  # log(1 + exp(x)) without overflow
    return reduce_losses(peak + ((-peak).exp() + (x - peak).exp()).log() - x * target, reduction)


def _hstack(tensors: Any) -> Any:
    return torch.cat([x if x.ndim else x[None] for x in tensors], int(tensors[0].ndim > 1))


def _prelu(x: Any, weight: Any) -> Any:
    return torch.where(x > 0, x, x * weight.reshape([-1, *[1] * (x.ndim - 2)] if x.ndim else []))


def _glu(x: Any, dim: int = -1) -> Any:
    value, gate = x.unflatten(dim, (2, -1)).unbind(dim % x.ndim)
    return value * gate.sigmoid()


_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
REWRITES: dict[str, Callable[..., Any]] = {
    **COMPOSITES,
    "selu": lambda x: F.elu(x, _SELU_ALPHA) * _SELU_SCALE,
    "celu": lambda x, alpha=1.0: F.elu(x / alpha) * alpha,
    "mish": lambda x: x * F.softplus(x).tanh(),
    "softsign": lambda x: x / (x.abs() + 1),
    "log_sigmoid": lambda x: -F.softplus(-x),
    "tanhshrink": lambda x: x - x.tanh(),
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
    "hardswish": lambda x: x * F.hardsigmoid(x),
    "softmin": lambda x, dim=None, **ignored: F.softmax(-x, dim),
    "prelu": _prelu,
    "glu": _glu,
    "conv2d": _plain_conv2d,
    "max": partial(_along, "max"),
    "min": partial(_along, "min"),
    "prod": _prod,
    "logsumexp": _logsumexp,
    "embedding": _embedding,
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "binary_cross_entropy_with_logits": _logistic_loss,
    "hstack": _hstack,
    "vstack": lambda tensors: torch.cat([x if x.ndim > 1 else x.reshape(1, -1) for x in tensors]),
    "column_stack": lambda tensors: torch.cat([x if x.ndim > 1 else x.reshape(-1, 1) for x in tensors], 1),
    "trace": lambda x: x.diagonal().sum(),
}
