"""Exact rules of convolution and pooling. A convolution and its two backward operations differentiate each other."""

import math
from typing import Any

from gradsight import ops
from gradsight.ops import Array, Pair, Shape
from gradsight.rules.reductions import winners
from gradsight.rules.table import EXACT


@EXACT.linear(ops.conv2d, 0)
def conv2d_image(
    d: Array, y: Array, x: Array, weight: Array, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    return ops.conv2d_input(d, weight, ops.shape(x), stride, padding, dilation, groups)


@EXACT.linear(ops.conv2d, 1)
def conv2d_filter(
    d: Array, y: Array, x: Array, weight: Array, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    return ops.conv2d_weight(d, x, ops.shape(weight), stride, padding, dilation, groups)


@EXACT.linear(ops.conv2d_input, 0)
def input_gradient(
    d: Array, y: Array, g: Array, weight: Array, shape: Shape, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    return ops.conv2d(d, weight, stride, padding, dilation, groups)


@EXACT.linear(ops.conv2d_input, 1)
def input_filter(
    d: Array, y: Array, g: Array, weight: Array, shape: Shape, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    return ops.conv2d_weight(g, d, ops.shape(weight), stride, padding, dilation, groups)


@EXACT.linear(ops.conv2d_weight, 0)
def weight_gradient(
    d: Array, y: Array, g: Array, x: Array, shape: Shape, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    return ops.conv2d(x, d, stride, padding, dilation, groups)


@EXACT.linear(ops.conv2d_weight, 1)
def weight_image(
    d: Array, y: Array, g: Array, x: Array, shape: Shape, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    return ops.conv2d_input(g, d, ops.shape(x), stride, padding, dilation, groups)


@EXACT.vjp(ops.windows)
def windows(d: Array, y: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair, fill: float) -> Array:
    return ops.unwindows(d, ops.shape(x), kernel, stride, padding)


@EXACT.jvp(ops.windows)
def windows_tangent(d: Array, y: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair, fill: float) -> Array:
    return ops.windows(d, kernel, stride, padding)


@EXACT.linear(ops.unwindows)
def unwindows(d: Array, y: Array, x: Array, shape: Shape, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    return ops.windows(d, kernel, stride, padding)


@EXACT.linear(ops.avg_pool2d)
def avg_pool2d(d: Array, y: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    size = kernel[0] * kernel[1]
    return ops.unwindows(ops.broadcast_to(d / size, (size, *ops.shape(y))), ops.shape(x), kernel, stride, padding)


@EXACT.vjp(ops.max_pool2d)
def max_pool2d(d: Array, y: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    shares = winners(y, ops.windows(x, kernel, stride, padding, -math.inf), 0, False)
    return ops.unwindows(d * shares, ops.shape(x), kernel, stride, padding)


@EXACT.jvp(ops.max_pool2d)
def max_pool2d_tangent(d: Array, y: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    shares = winners(y, ops.windows(x, kernel, stride, padding, -math.inf), 0, False)
    return ops.sum(ops.windows(d, kernel, stride, padding) * shares, 0)
