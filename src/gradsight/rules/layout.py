"""Exact rules of operations that move elements. Each is linear, so its rule is its transpose."""

from typing import Any

from gradsight import ops
from gradsight.ops import Array, Shape
from gradsight.rules.table import EXACT


@EXACT.linear(ops.reshape)
@EXACT.linear(ops.expand_dims)
@EXACT.linear(ops.squeeze)
def reshape(d: Array, y: Array, x: Array, how: Any) -> Array:
    return ops.reshape(d, ops.shape(x))


@EXACT.linear(ops.ravel)
def ravel(d: Array, y: Array, x: Array) -> Array:
    return ops.reshape(d, ops.shape(x))


@EXACT.linear(ops.asarray)
@EXACT.linear(ops.copy)
def copy(d: Array, y: Array, x: Array) -> Array:
    return d


@EXACT.linear(ops.copy_as)
@EXACT.linear(ops.cast_like)
def cast_like(d: Array, y: Array, x: Array, like: Array) -> Array:
    return d


@EXACT.linear(ops.broadcast_to)
def broadcast_to(d: Array, y: Array, x: Array, shape: Shape) -> Array:
    return ops.unbroadcast(d, ops.shape(x))


@EXACT.linear(ops.transpose)
def transpose(d: Array, y: Array, x: Array, axes: Any) -> Array:
    return ops.transpose(d, ops.inverse_permutation(axes))


@EXACT.linear(ops.swapaxes)
def swapaxes(d: Array, y: Array, x: Array, axis1: int, axis2: int) -> Array:
    return ops.swapaxes(d, axis1, axis2)


@EXACT.linear(ops.moveaxis)
def moveaxis(d: Array, y: Array, x: Array, source: Any, destination: Any) -> Array:
    return ops.moveaxis(d, destination, source)


@EXACT.linear(ops.flip)
def flip(d: Array, y: Array, x: Array, axis: Any) -> Array:
    return ops.flip(d, axis)


@EXACT.linear(ops.roll)
def roll(d: Array, y: Array, x: Array, shift: Any, axis: Any) -> Array:
    return ops.roll(d, ops.opposite(shift), axis)


@EXACT.linear(ops.tril)
def tril(d: Array, y: Array, x: Array, k: int) -> Array:
    return ops.unbroadcast(ops.tril(d, k), ops.shape(x))


@EXACT.linear(ops.triu)
def triu(d: Array, y: Array, x: Array, k: int) -> Array:
    return ops.unbroadcast(ops.triu(d, k), ops.shape(x))


@EXACT.linear(ops.concatenate)
def concatenate(d: Array, y: Array, arrays: Any, axis: int) -> Array:
    return ops.unconcatenate(d, ops.shapes(arrays), axis)


@EXACT.linear(ops.unconcatenate)
def unconcatenate(d: Array, y: Array, x: Array, shapes: Any, axis: int) -> Array:
    return ops.concatenate(d, axis)


@EXACT.linear(ops.stack)
def stack(d: Array, y: Array, arrays: Any, axis: int) -> Array:
    return ops.unstack(d, axis)


@EXACT.linear(ops.unstack)
def unstack(d: Array, y: Array, x: Array, axis: int) -> Array:
    return ops.stack(d, axis)


@EXACT.linear(ops.getitem)
def getitem(d: Array, y: Array, x: Array, index: Any) -> Array:
    return ops.scatter(d, index, ops.shape(x))


@EXACT.linear(ops.scatter)
def scatter(d: Array, y: Array, x: Array, index: Any, shape: Shape) -> Array:
    return ops.unbroadcast(d[index], ops.shape(x))


@EXACT.linear(ops.gather)
def gather(d: Array, y: Array, x: Array, numbers: Array) -> Array:
    return ops.ungather(d, numbers, ops.shape(x))


@EXACT.linear(ops.ungather)
def ungather(d: Array, y: Array, x: Array, numbers: Array, shape: Shape) -> Array:
    return ops.gather(d, numbers)
