"""Links as an array type of ``gradsight.ops``, so that the shared rules run on them.

The operations that only backward passes use are written with those that every link has.
"""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight import ops
from gradsight.chain.link import Link


def numbered(shape: Any) -> Tensor:
    """1, 2, 3, ... in `shape`. An operation that only moves elements shows on these where each one goes."""
    return torch.arange(1, math.prod(shape) + 1).reshape(tuple(shape))


def _zeros(like: Any, shape: Any) -> Any:
    corner = like[(0,) * like.ndim] if like.numel() else like.sum()
    return torch.zeros_like(corner).expand(tuple(shape)).clone()


def _scatter(d: Any, index: Any, shape: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or isinstance(part, (int, slice)) for part in parts):
        return ungather(d, numbered(shape)[index], shape)
    total = _zeros(d, shape)
    total[index] = d
    return total


def ungather(d: Any, numbers: Tensor, shape: Any) -> Any:
    """For each place of `shape`, the sum of the elements of `d` that carry its number. It only indexes and adds."""
    numbers, size = numbers.reshape(-1), math.prod(shape)
    ranked, order = numbers.sort(stable=True)
    turns = torch.arange(len(ranked)) - torch.searchsorted(ranked, ranked)  # how many before it share its place
    turns[ranked == 0] = -1
    values, total = d.reshape(-1), _zeros(d, (size,))
    for turn in range(int(turns.max()) + 1 if len(turns) else 0):
        places = ranked[turns == turn] - 1
        total[places] = total[places] + values[order[turns == turn]]
    return total.reshape(tuple(shape))


def _conv2d_input(d: Any, weight: Any, shape: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    """A full convolution of the gradient, spread out by the stride, with the filter turned round."""
    if tuple(stride) != (1, 1):
        spread = [(length - 1) * step + 1 for length, step in zip(d.shape[2:], stride, strict=True)]
        d = _scatter(d, (..., slice(None, None, stride[0]), slice(None, None, stride[1])), (*d.shape[:2], *spread))
    window, crop = [], []
    for axis in (0, 1):
        reach = (weight.shape[2 + axis] - 1) * dilation[axis]
        before, after = reach - padding[axis], shape[2 + axis] + padding[axis] - d.shape[2 + axis]
        window.append((max(before, 0), max(after, 0)))
        crop.append(slice(max(-before, 0), max(-before, 0) + shape[2 + axis]))
    turned = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip((2, 3))
    return F.conv2d(F.pad(d, (*window[1], *window[0])), turned, None, 1, 0, dilation, groups)[..., crop[0], crop[1]]


def _conv2d_weight(d: Any, x: Any, shape: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    """A convolution of the input with the gradient, in which the batch takes the part of the channels."""
    images = x.unflatten(1, (groups, -1)).permute(2, 1, 0, 3, 4).flatten(1, 2)
    total = F.conv2d(images, d.transpose(0, 1), None, dilation, padding, stride, groups)
    return total.transpose(0, 1)[..., : shape[2], : shape[3]]


ops.register_array_type(
    Link,
    shape=lambda x: tuple(x.shape),
    zeros_like=torch.zeros_like,
    add=operator.add,
    operations={
        **ops.array_type_of(torch.zeros(())).operations,  # type: ignore[union-attr]
        "scatter": _scatter,
        "ungather": ungather,
        "conv2d_input": _conv2d_input,
        "conv2d_weight": _conv2d_weight,
    },
)
