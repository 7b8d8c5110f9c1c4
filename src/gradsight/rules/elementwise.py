"""Exact rules of elementwise operations."""

from gradsight import ops
from gradsight.ops import Array
from gradsight.rules.table import EXACT


@EXACT.elementwise(ops.exp)
def exp(d: Array, y: Array, x: Array) -> Array:
    return d * y


@EXACT.elementwise(ops.log)
def log(d: Array, y: Array, x: Array) -> Array:
    return d / x


@EXACT.elementwise(ops.sin)
def sin(d: Array, y: Array, x: Array) -> Array:
    return d * ops.cos(x)


@EXACT.elementwise(ops.cos)
def cos(d: Array, y: Array, x: Array) -> Array:
    return -d * ops.sin(x)


@EXACT.elementwise(ops.sqrt)
def sqrt(d: Array, y: Array, x: Array) -> Array:
    return d / (2 * y)


@EXACT.elementwise(ops.tanh)
def tanh(d: Array, y: Array, x: Array) -> Array:
    return d * (1 - y * y)
