"""From a PyTorch call to an operation of the shared table, with that operation's arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from gradsight import ops
from gradsight.chain.composite import COMPOSITES, dims_of, pair
from gradsight.chain.link import Link
from gradsight.chain.spelling import cast_dtype, words
from gradsight.intercept import Call

Bound = tuple[ops.Op, tuple[Any, ...]]
_RESHAPES = words("view reshape flatten unflatten ravel squeeze unsqueeze")


def bind(call: Call) -> Bound | None:
    """None if the table has no operation that matches this call with these options."""
    name, op = call.name, call.op
    if name in ("clone", "contiguous", "pos") or cast_dtype(call) is not None:
        return ops.copy, call.args[:1]
    if name in _RESHAPES:
        return ops.reshape, (call.args[0], None)
    if name in _BINDINGS:
        return _BINDINGS[name](*call.args, **call.kwargs)
    if op is None or ops.Trait.ELEMENTWISE not in op.traits:
        return None
    try:
        return op, op.bind(*call.args, **({} if ops.Trait.STEP in op.traits else call.kwargs))
    except TypeError:
        return None


def _reduction(op: ops.Op, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Bound:
    return op, (x, dims_of(x, dim), keepdim)


def _extreme(whole: ops.Op, pairwise: ops.Op, x: Any, other: Any = None, *_: Any, **options: Any) -> Bound | None:
    if isinstance(other, (torch.Tensor, Link)):
        return pairwise, (x, other)
    return (whole, (x, None, False)) if other is None and not options else None


def _softmax(op: ops.Op, x: Any, dim: int | None = None, *_: Any, **ignored: Any) -> Bound | None:
    return None if dim is None else (op, (x, dim))


def _many(values: tuple[Any, ...], options: dict[str, Any]) -> tuple[int, ...]:
    given = (*values, *options.values())
    return tuple(given if isinstance(given[0], int) else given[0])


def _conv2d(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Bound | None:
    if bias is not None or isinstance(padding, str) or x.ndim != 4:
        return None
    return ops.conv2d, (x, weight, pair(stride), pair(padding), pair(dilation), groups)


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Bound:
    return (ops.divide if rounding_mode is None else ops.floor_divide), (a, b)


_BINDINGS: dict[str, Callable[..., Bound | None]] = {
    "div": _div,
    "clamp": lambda x, min=None, max=None: (ops.clip, (x, min, max)),
    "clamp_min": lambda x, min: (ops.clip, (x, min, None)),
    "clamp_max": lambda x, max: (ops.clip, (x, None, max)),
    "gelu": lambda x, approximate="none": (ops.gelu, (x,)) if approximate == "none" else None,
    "softplus": lambda x, beta=1, threshold=20: (ops.softplus, (x,)) if beta == 1 and threshold >= 20 else None,
    "matmul": lambda a, b: (ops.matmul, (a, b)),
    "conv2d": _conv2d,
    "sum": partial(_reduction, ops.sum),
    "amax": partial(_reduction, ops.max),
    "amin": partial(_reduction, ops.min),
    "max": partial(_extreme, ops.max, ops.maximum),
    "min": partial(_extreme, ops.min, ops.minimum),
    "cumsum": lambda x, dim: (ops.cumsum, (x, dim)),
    "softmax": partial(_softmax, ops.softmax),
    "log_softmax": partial(_softmax, ops.log_softmax),
    "t": lambda x: (ops.transpose, (x, None)),
    "transpose": lambda x, dim0, dim1: (ops.swapaxes, (x, dim0, dim1)),
    "permute": lambda x, *dims, **options: (ops.transpose, (x, _many(dims, options))),
    "flip": lambda x, *dims, **options: (ops.flip, (x, _many(dims, options))),
    "expand": lambda x, *_, **__: (ops.broadcast_to, (x, None)),
    "getitem": lambda x, index: (ops.getitem, (x, index)),
    "cat": lambda tensors, dim=0: (ops.concatenate, (list(tensors), dim)),
    "stack": lambda tensors, dim=0: (ops.stack, (list(tensors), dim)),
}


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
    chosen = places == torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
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


REWRITES: dict[str, Callable[..., Any]] = {
    **COMPOSITES,
    "conv2d": _plain_conv2d,
    "max": partial(_along, "max"),
    "min": partial(_along, "min"),
    "prod": _prod,
    "logsumexp": _logsumexp,
    "embedding": _embedding,
}
"""Calls that `bind` does not match, in terms of those that it does."""
