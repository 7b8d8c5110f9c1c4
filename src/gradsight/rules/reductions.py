"""Exact rules of reductions and scans."""

from gradsight import ops
from gradsight.ops import Array, Axis, Shape
from gradsight.rules.table import EXACT


def winners(y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    """Each element's share in a maximum or minimum: tied elements get equal parts."""
    tied = ops.indicator(x == ops.unreduce(y, ops.shape(x), axis, keepdims), x)
    return tied / ops.sum(tied, axis, True)


def other_factors(x: Array, axis: Axis) -> Array:
    """For each element, the product of the others. It divides by nothing, so zeros are safe."""
    shape = ops.shape(x)
    axes = ops.axes_of(shape, axis)
    front = tuple(range(len(axes)))
    moved = ops.moveaxis(x, axes, front)
    rows = ops.reshape(moved, (ops.count(shape, axis), -1))
    one = ops.zeros_like(rows[:1]) + 1
    before = ops.cumprod(ops.concatenate((one, rows[:-1])), 0)
    after = ops.cumprod(ops.concatenate((one, rows[:0:-1])), 0)[::-1]
    return ops.moveaxis(ops.reshape(before * after, ops.shape(moved)), front, axes)


def along(x: Array, axis: int | None) -> Array:
    """`x` with the axis of a scan in front."""
    return ops.ravel(x) if axis is None else ops.moveaxis(x, axis, 0)


@EXACT.linear(ops.sum)
def sum(d: Array, y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    return ops.unreduce(d, ops.shape(x), axis, keepdims)


@EXACT.linear(ops.mean)
def mean(d: Array, y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    return ops.unreduce(d / ops.count(ops.shape(x), axis), ops.shape(x), axis, keepdims)


@EXACT.linear(ops.unreduce)
def unreduce(d: Array, y: Array, x: Array, shape: Shape, axis: Axis, keepdims: bool) -> Array:
    return ops.sum(d, axis, keepdims)


@EXACT.linear(ops.unbroadcast)
def unbroadcast(d: Array, y: Array, x: Array, shape: Shape) -> Array:
    return ops.unbroadcast(d, ops.shape(x)) if ops.ndim(x) <= len(shape) else ops.broadcast_to(d, ops.shape(x))


@EXACT.vjp(ops.max)
@EXACT.vjp(ops.min)
def extreme(d: Array, y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    return ops.unreduce(d, ops.shape(x), axis, keepdims) * winners(y, x, axis, keepdims)


@EXACT.jvp(ops.max)
@EXACT.jvp(ops.min)
def extreme_tangent(d: Array, y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    return ops.sum(d * winners(y, x, axis, keepdims), axis, keepdims)


@EXACT.vjp(ops.prod)
def prod(d: Array, y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    return ops.unreduce(d, ops.shape(x), axis, keepdims) * other_factors(x, axis)


@EXACT.jvp(ops.prod)
def prod_tangent(d: Array, y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    return ops.sum(d * other_factors(x, axis), axis, keepdims)


@EXACT.vjp(ops.norm)
def norm(d: Array, y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    # A zero vector gets the gradient zero, as abs does at zero.
    return ops.unreduce(d / (y + ops.indicator(y == 0, y)), ops.shape(x), axis, keepdims) * x


@EXACT.jvp(ops.norm)
def norm_tangent(d: Array, y: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    return ops.sum(d * x, axis, keepdims) / (y + ops.indicator(y == 0, y))


@EXACT.linear(ops.cumsum)
def cumsum(d: Array, y: Array, x: Array, axis: int | None) -> Array:
    return ops.reshape(ops.flip(ops.cumsum(ops.flip(d, axis), axis), axis), ops.shape(x))


@EXACT.vjp(ops.cumprod)
def cumprod(d: Array, y: Array, x: Array, axis: int | None) -> Array:
    factors, products, total = along(x, axis), along(y, axis), ops.copy(along(d, axis))
    for i in range(len(total) - 1, 0, -1):
        total[i - 1] += total[i] * factors[i]
        total[i] *= products[i - 1]
    return ops.reshape(total, ops.shape(x)) if axis is None else ops.moveaxis(total, 0, axis)


@EXACT.jvp(ops.cumprod)
def cumprod_tangent(d: Array, y: Array, x: Array, axis: int | None) -> Array:
    factors, products, total = along(x, axis), along(y, axis), ops.copy(along(d, axis))
    for i in range(1, len(total)):
        total[i] = total[i] * products[i - 1] + total[i - 1] * factors[i]
    return total if axis is None else ops.moveaxis(total, 0, axis)


@EXACT.vjp(ops.softmax)
@EXACT.jvp(ops.softmax)
def softmax(d: Array, y: Array, x: Array, axis: int) -> Array:
    return y * (d - ops.sum(d * y, axis, True))


@EXACT.vjp(ops.log_softmax)
def log_softmax(d: Array, y: Array, x: Array, axis: int) -> Array:
    return d - ops.exp(y) * ops.sum(d, axis, True)


@EXACT.jvp(ops.log_softmax)
def log_softmax_tangent(d: Array, y: Array, x: Array, axis: int) -> Array:
    return d - ops.sum(d * ops.exp(y), axis, True)
