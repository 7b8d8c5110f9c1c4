"""Exact rules of elementwise operations of several arrays. A tie shares the gradient equally."""

from gradsight import ops
from gradsight.ops import Array
from gradsight.rules.table import EXACT


@EXACT.elementwise(ops.add, 0)
@EXACT.elementwise(ops.add, 1)
@EXACT.elementwise(ops.subtract, 0)
@EXACT.elementwise(ops.remainder, 0)
@EXACT.elementwise(ops.fmod, 0)
def unchanged(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d


@EXACT.elementwise(ops.subtract, 1)
def subtrahend(d: Array, y: Array, a: Array, b: Array) -> Array:
    return -d


@EXACT.elementwise(ops.multiply, 0)
def left_factor(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * b


@EXACT.elementwise(ops.multiply, 1)
def right_factor(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * a


@EXACT.elementwise(ops.divide, 0)
def numerator(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d / b


@EXACT.elementwise(ops.divide, 1)
def denominator(d: Array, y: Array, a: Array, b: Array) -> Array:
    return -d * y / b


@EXACT.elementwise(ops.power, 0)
def base(d: Array, y: Array, a: Array, b: Array) -> Array:
    # Where b is 0 the slope is 0, also at a = 0, where a ** -1 would make it NaN.
    if isinstance(b, int | float):
        return d * b * a ** (b - 1 if b else 0)
    return d * b * a ** (b - 1 + ops.indicator((b == 0) & (a == 0), y))


@EXACT.elementwise(ops.power, 1)
def exponent(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * y * ops.log(a + ops.indicator(a == 0, y))


@EXACT.elementwise(ops.remainder, 1)
@EXACT.elementwise(ops.fmod, 1)
def modulus(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * ops.round((y - a) / b)


@EXACT.elementwise(ops.maximum, 0)
@EXACT.elementwise(ops.minimum, 0)
def left_extreme(d: Array, y: Array, a: Array, b: Array) -> Array:
    return ops.keep(d, a == y) - ops.keep(0.5 * d, a == b)


@EXACT.elementwise(ops.maximum, 1)
@EXACT.elementwise(ops.minimum, 1)
def right_extreme(d: Array, y: Array, a: Array, b: Array) -> Array:
    return ops.keep(d, b == y) - ops.keep(0.5 * d, a == b)


@EXACT.elementwise(ops.arctan2, 0)
def rise(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * b / (a * a + b * b)


@EXACT.elementwise(ops.arctan2, 1)
def run(d: Array, y: Array, a: Array, b: Array) -> Array:
    return -d * a / (a * a + b * b)


@EXACT.elementwise(ops.hypot, 0)
def left_leg(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * a / y


@EXACT.elementwise(ops.hypot, 1)
def right_leg(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * b / y


@EXACT.elementwise(ops.logaddexp, 0)
def left_logarithm(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * ops.exp(a - y)


@EXACT.elementwise(ops.logaddexp, 1)
def right_logarithm(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * ops.exp(b - y)


@EXACT.elementwise(ops.where, 1)
def chosen(d: Array, y: Array, condition: Array, a: Array, b: Array) -> Array:
    return ops.keep(d, condition)


@EXACT.elementwise(ops.where, 2)
def otherwise(d: Array, y: Array, condition: Array, a: Array, b: Array) -> Array:
    return ops.keep(d, condition == False)  # noqa: E712  (arrays have no `not`)


@EXACT.elementwise(ops.keep)
def kept(d: Array, y: Array, x: Array, condition: Array) -> Array:
    return ops.keep(d, condition)


@EXACT.elementwise(ops.clip, 0)
def unclipped(d: Array, y: Array, x: Array, low: Array, high: Array) -> Array:
    return ops.keep(d, x == y)


@EXACT.elementwise(ops.clip, 1)
def floor(d: Array, y: Array, x: Array, low: Array, high: Array) -> Array:
    if high is None:
        return ops.keep(d, x < low)
    return ops.keep(d, (x < low) & (low < high))


@EXACT.elementwise(ops.clip, 2)
def ceiling(d: Array, y: Array, x: Array, low: Array, high: Array) -> Array:
    return ops.keep(d, (x != y) & (y == high))
