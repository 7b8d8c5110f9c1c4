"""PyTorch's functions and methods, in terms of the vocabulary."""

from collections import namedtuple
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional, grad

from gradsight import ops
from gradsight.ops import Array, Trait
from gradsight.ops import pytorch as _implementations
from gradsight.source.library import algebra, statistics
from gradsight.source.library.table import describe, equivalent, unsupported

Extreme = namedtuple("Extreme", "values indices")
_SAME_MEANING = (ops.matmul, ops.inv, ops.solve, ops.cholesky, ops.broadcast_to, ops.swapaxes, ops.moveaxis, ops.ravel)


def _both(*names: str) -> list[Any]:
    return [getattr(owner, name) for owner in (torch, Tensor, functional) for name in names if hasattr(owner, name)]


for _owner in (torch, Tensor, functional, torch.linalg):
    for _name in dir(_owner):
        _op = ops.named(_name)
        fits = _op is not None and (Trait.ELEMENTWISE in _op.traits or _op in _SAME_MEANING)
        if (
            _op is not None
            and fits
            and _op.name in _implementations.OPERATIONS
            and (_owner, _name) != (Tensor, "where")
        ):
            describe(getattr(_owner, _name), op=_op)
describe(*_both("zeros", "ones", "eye", "size", "new_ones", "any", "all"), constant=True)


def _reduction(op: ops.Op) -> Any:
    def reduced(x: Array, dim: Any = None, keepdim: bool = False, axis: Any = None, keepdims: bool = False) -> Array:
        return op(x, dim if axis is None else axis, keepdim or keepdims)

    return reduced


def _extreme(reduce: ops.Op, choose: ops.Op, place: Any) -> Any:
    def extreme(x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        if dim is None:
            return reduce(x)
        if not isinstance(dim, int | np.integer):
            return choose(x, dim)
        return Extreme(reduce(x, dim, keepdim), place(x, dim, keepdim))

    return extreme


for _name, _op in (("sum", ops.sum), ("mean", ops.mean), ("amax", ops.max), ("amin", ops.min)):
    equivalent(*_both(_name))(_reduction(_op))
equivalent(*_both("max"))(_extreme(ops.max, ops.maximum, torch.argmax))
equivalent(*_both("min"))(_extreme(ops.min, ops.minimum, torch.argmin))


def _gathered(sizes: Any) -> Any:
    """The sizes in ``x.view(2, 3)`` or ``x.view((2, 3))``."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


@equivalent(*_both("reshape", "view"))
def reshape(x: Array, *shape: Any) -> Array:
    return ops.reshape(x, _gathered(shape))


@equivalent(*_both("flatten"))
def flatten(x: Array, start_dim: int = 0) -> Array:
    return ops.reshape(x, (*ops.shape(x)[:start_dim], -1))


def expanded_shape(x: Array, sizes: Any) -> tuple[int, ...]:
    return tuple(x.expand(sizes).shape)


describe(expanded_shape, constant=True)


@equivalent(Tensor.expand)
def expand(x: Array, *sizes: Any) -> Array:
    return ops.broadcast_to(x, expanded_shape(x, _gathered(sizes)))


@equivalent(*_both("unsqueeze"))
def unsqueeze(x: Array, dim: int) -> Array:
    return ops.expand_dims(x, dim)


@equivalent(*_both("squeeze"))
def squeeze(x: Array, dim: Any = None) -> Array:
    return ops.squeeze(x, dim)


@equivalent(*_both("permute"))
def permute(x: Array, *dims: Any) -> Array:
    return ops.transpose(x, _gathered(dims))


@equivalent(*_both("transpose", "mT"))
def transpose(x: Array, dim0: int = -1, dim1: int = -2) -> Array:
    return ops.swapaxes(x, dim0, dim1)


@equivalent(*_both("t", "T"))
def reverse_axes(x: Array) -> Array:
    return ops.transpose(x)


@equivalent(*_both("clone"))
def clone(x: Array) -> Array:
    return ops.copy(x)


@equivalent(Tensor.contiguous)
def contiguous(x: Array) -> Array:
    return ops.reshape(ops.ravel(x), ops.shape(x))


@equivalent(*_both("dot"))
def dot(a: Array, b: Array) -> Array:
    return a @ b


equivalent(*_both("outer"))(algebra.outer)
equivalent(torch.einsum)(algebra.einsum)


@equivalent(*_both("var"))
def var(x: Array, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Array:
    if isinstance(dim, bool):
        unsupported("`unbiased`, in place of `correction`,")
    return statistics.var(x, dim, ddof=correction, keepdims=keepdim)


@equivalent(*_both("std"))
def std(x: Array, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Array:
    return ops.sqrt(var(x, dim, correction=correction, keepdim=keepdim))


@equivalent(*_both("norm"), torch.linalg.norm, torch.linalg.vector_norm)
def norm(x: Array, *, dim: Any = None, keepdim: bool = False) -> Array:
    return ops.norm(x, dim, keepdim)


@equivalent(functional.cross_entropy)
def cross_entropy(logits: Array, labels: Array) -> Array:
    if ops.ndim(logits) != 2 or ops.ndim(labels) != 1 or torch.any(labels < 0):
        unsupported("cross_entropy without one class index for each row")
    return -ops.mean(ops.log_softmax(logits, 1)[torch.arange(len(labels)), labels])


@equivalent(*_both("clamp", "clip"))
def clamp(x: Array, min: Array = None, max: Array = None) -> Array:
    return ops.clip(x, min, max)


def _along(op: ops.Op) -> Any:
    return lambda x, dim=0: op(x, dim)


for _name in ("cat", "concat", "stack", "cumsum"):
    equivalent(*_both(_name))(_along(ops.named(_name)))  # type: ignore[arg-type]


@equivalent(*_both("softmax"))
def softmax(x: Array, dim: int) -> Array:
    return ops.softmax(x, dim)


@equivalent(*_both("log_softmax"))
def log_softmax(x: Array, dim: int) -> Array:
    return ops.log_softmax(x, dim)


@equivalent(functional.linear)
def linear(x: Array, weight: Array, bias: Array = None) -> Array:
    return x @ weight.T if bias is None else x @ weight.T + bias


@equivalent(functional.mse_loss)
def mse_loss(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    squares = (x - target) ** 2
    return squares if reduction == "none" else ops.mean(squares) if reduction == "mean" else ops.sum(squares)


@equivalent(functional.conv2d)
def conv2d(
    x: Array, weight: Array, bias: Array = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Array:
    if isinstance(padding, str):
        unsupported("padding given by name")
    y = ops.conv2d(x, weight, stride, padding, dilation, groups)
    return y if bias is None else y + ops.reshape(bias, (-1, 1, 1))


@equivalent(grad.conv2d_input)
def conv2d_input(
    size: Any, weight: Array, d: Array, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Array:
    return ops.conv2d_input(d, weight, size, stride, padding, dilation, groups)


@equivalent(grad.conv2d_weight)
def conv2d_weight(
    x: Array, size: Any, d: Array, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Array:
    return ops.conv2d_weight(d, x, size, stride, padding, dilation, groups)


def pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


describe(pair, constant=True)


def _pooling(op: ops.Op) -> Any:
    def pool(x: Array, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Array:
        return op(x, pair(kernel_size), pair(stride or kernel_size), pair(padding))

    return pool


equivalent(functional.avg_pool2d)(_pooling(ops.avg_pool2d))
equivalent(functional.max_pool2d, torch.max_pool2d)(_pooling(ops.max_pool2d))
