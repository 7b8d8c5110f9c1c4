"""Convolution and pooling.

A convolution's layout and options are those of the array's own library, since its rules only hand them on.
Pooling works on the last two axes, and its `kernel`, `stride` and `padding` are pairs.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from gradsight.errors import GradsightError
from gradsight.ops.layout import Shape
from gradsight.ops.op import Array, Trait, operation
from gradsight.ops.reductions import max as _max
from gradsight.ops.reductions import mean as _mean

Pair = tuple[int, int]


def _not_in_numpy() -> GradsightError:
    return GradsightError("NumPy has no conv2d. Pass PyTorch or TensorFlow tensors.")


@operation()
def conv2d(x: Array, weight: Array, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> Array:
    raise _not_in_numpy()


@operation()
def conv2d_input(d: Array, weight: Array, shape: Shape, stride: Any, padding: Any, dilation: Any, groups: int) -> Array:
    raise _not_in_numpy()


@operation()
def conv2d_weight(d: Array, x: Array, shape: Shape, stride: Any, padding: Any, dilation: Any, groups: int) -> Array:
    raise _not_in_numpy()


def window_slices(padded: Shape, kernel: Pair, stride: Pair) -> Iterator[tuple[Any, slice, slice]]:
    """For each place in the kernel, the index of the elements that fall on it."""
    height, width = padded[-2] - kernel[0] + 1, padded[-1] - kernel[1] + 1
    for row, column in product(range(kernel[0]), range(kernel[1])):
        yield ..., slice(row, row + height, stride[0]), slice(column, column + width, stride[1])


def padded_shape(shape: Shape, padding: Pair) -> Shape:
    return (*shape[:-2], shape[-2] + 2 * padding[0], shape[-1] + 2 * padding[1])


def interior(shape: Shape, padding: Pair) -> tuple[Any, slice, slice]:
    return ..., slice(padding[0], padding[0] + shape[-2]), slice(padding[1], padding[1] + shape[-1])


@operation()
def windows(x: Array, kernel: Pair, stride: Pair, padding: Pair, fill: float = 0.0) -> Array:
    """Every pooling window, with the places of the kernel on a new first axis."""
    padded = np.full(padded_shape(x.shape, padding), fill, x.dtype)
    padded[interior(x.shape, padding)] = x
    return np.stack([padded[index] for index in window_slices(padded.shape, kernel, stride)])


@operation(Trait.LINEAR)
def unwindows(x: Array, shape: Shape, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    total = np.zeros(padded_shape(shape, padding), x.dtype)
    for piece, index in zip(x, window_slices(total.shape, kernel, stride), strict=True):
        total[index] += piece
    return total[interior(shape, padding)]


@operation(Trait.LINEAR, portable=True)
def avg_pool2d(x: Array, kernel: Pair, stride: Pair, padding: Pair = (0, 0)) -> Array:
    return _mean(windows(x, kernel, stride, padding), 0)


@operation(Trait.PIECEWISE_LINEAR, portable=True)
def max_pool2d(x: Array, kernel: Pair, stride: Pair, padding: Pair = (0, 0)) -> Array:
    return _max(windows(x, kernel, stride, padding, -np.inf), 0)
