"""Exact rules of elementwise operations of one array."""

import math

from gradsight import ops
from gradsight.ops import Array
from gradsight.rules.table import EXACT


@EXACT.elementwise(ops.exp)
def exp(d: Array, y: Array, x: Array) -> Array:
    return d * y


@EXACT.elementwise(ops.exp2)
def exp2(d: Array, y: Array, x: Array) -> Array:
    return d * y * math.log(2)


@EXACT.elementwise(ops.expm1)
def expm1(d: Array, y: Array, x: Array) -> Array:
    return d * (y + 1)


@EXACT.elementwise(ops.log)
def log(d: Array, y: Array, x: Array) -> Array:
    return d / x


@EXACT.elementwise(ops.log2)
def log2(d: Array, y: Array, x: Array) -> Array:
    return d / (x * math.log(2))


@EXACT.elementwise(ops.log10)
def log10(d: Array, y: Array, x: Array) -> Array:
    return d / (x * math.log(10))


@EXACT.elementwise(ops.log1p)
def log1p(d: Array, y: Array, x: Array) -> Array:
    return d / (1 + x)


@EXACT.elementwise(ops.sin)
def sin(d: Array, y: Array, x: Array) -> Array:
    return d * ops.cos(x)


@EXACT.elementwise(ops.cos)
def cos(d: Array, y: Array, x: Array) -> Array:
    return -d * ops.sin(x)


@EXACT.elementwise(ops.tan)
def tan(d: Array, y: Array, x: Array) -> Array:
    return d * (1 + y * y)


@EXACT.elementwise(ops.arcsin)
def arcsin(d: Array, y: Array, x: Array) -> Array:
    return d / ops.sqrt(1 - x * x)


@EXACT.elementwise(ops.arccos)
def arccos(d: Array, y: Array, x: Array) -> Array:
    return -d / ops.sqrt(1 - x * x)


@EXACT.elementwise(ops.arctan)
def arctan(d: Array, y: Array, x: Array) -> Array:
    return d / (1 + x * x)


@EXACT.elementwise(ops.sinh)
def sinh(d: Array, y: Array, x: Array) -> Array:
    return d * ops.cosh(x)


@EXACT.elementwise(ops.cosh)
def cosh(d: Array, y: Array, x: Array) -> Array:
    return d * ops.sinh(x)


@EXACT.elementwise(ops.tanh)
def tanh(d: Array, y: Array, x: Array) -> Array:
    return d * (1 - y * y)


@EXACT.elementwise(ops.arcsinh)
def arcsinh(d: Array, y: Array, x: Array) -> Array:
    return d / ops.sqrt(x * x + 1)


@EXACT.elementwise(ops.arccosh)
def arccosh(d: Array, y: Array, x: Array) -> Array:
    return d / ops.sqrt(x * x - 1)


@EXACT.elementwise(ops.arctanh)
def arctanh(d: Array, y: Array, x: Array) -> Array:
    return d / (1 - x * x)


@EXACT.elementwise(ops.sqrt)
def sqrt(d: Array, y: Array, x: Array) -> Array:
    return d / (2 * y)


@EXACT.elementwise(ops.cbrt)
def cbrt(d: Array, y: Array, x: Array) -> Array:
    return d / (3 * y * y)


@EXACT.elementwise(ops.square)
def square(d: Array, y: Array, x: Array) -> Array:
    return 2 * d * x


@EXACT.elementwise(ops.reciprocal)
def reciprocal(d: Array, y: Array, x: Array) -> Array:
    return -d * y * y


@EXACT.elementwise(ops.rsqrt)
def rsqrt(d: Array, y: Array, x: Array) -> Array:
    return -0.5 * d * y * y * y


@EXACT.elementwise(ops.negative)
def negative(d: Array, y: Array, x: Array) -> Array:
    return -d


@EXACT.elementwise(ops.abs)
def abs(d: Array, y: Array, x: Array) -> Array:
    return d * ops.sign(x)


@EXACT.elementwise(ops.erf)
def erf(d: Array, y: Array, x: Array) -> Array:
    return d * ops.exp(-x * x) * (2 / math.sqrt(math.pi))


@EXACT.elementwise(ops.erfc)
def erfc(d: Array, y: Array, x: Array) -> Array:
    return d * ops.exp(-x * x) * (-2 / math.sqrt(math.pi))


@EXACT.elementwise(ops.sigmoid)
def sigmoid(d: Array, y: Array, x: Array) -> Array:
    return d * y * (1 - y)


@EXACT.elementwise(ops.softplus)
def softplus(d: Array, y: Array, x: Array) -> Array:
    return d * ops.sigmoid(x)


@EXACT.elementwise(ops.silu)
def silu(d: Array, y: Array, x: Array) -> Array:
    gate = ops.sigmoid(x)
    return d * (gate + y * (1 - gate))


@EXACT.elementwise(ops.gelu)
def gelu(d: Array, y: Array, x: Array) -> Array:
    below = 0.5 + 0.5 * ops.erf(x * math.sqrt(0.5))
    return d * (below + x * ops.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


@EXACT.elementwise(ops.relu)
def relu(d: Array, y: Array, x: Array) -> Array:
    return ops.keep(d, x > 0)


@EXACT.elementwise(ops.elu)
def elu(d: Array, y: Array, x: Array, alpha: float = 1.0) -> Array:
    return ops.where(x > 0, d, d * (y + alpha))


@EXACT.elementwise(ops.leaky_relu)
def leaky_relu(d: Array, y: Array, x: Array, negative_slope: float = 0.01) -> Array:
    return ops.where(x > 0, d, d * negative_slope)
