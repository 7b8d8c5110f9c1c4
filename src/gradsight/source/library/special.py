"""``scipy.special``. This module loads once SciPy's has."""

from typing import Any

from scipy import special

from gradsight import ops
from gradsight.ops import Array
from gradsight.source.library import numerics, statistics
from gradsight.source.library.table import describe, equivalent

for _name in ("expit", "erf", "erfc", "log1p", "expm1", "cbrt"):
    describe(getattr(special, _name), op=ops.named(_name))


@equivalent(special.logsumexp)
def logsumexp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return statistics.logsumexp(a, axis, keepdims)


@equivalent(special.log_softmax)
def log_softmax(x: Array, axis: Any = None) -> Array:
    return ops.log_softmax(x, axis)


@equivalent(special.softmax)
def softmax(x: Array, axis: Any = None) -> Array:
    return ops.softmax(x, axis)


@equivalent(special.logit)
def logit(x: Array) -> Array:
    return ops.log(x) - ops.log1p(-x)


@equivalent(special.ndtr)
def ndtr(x: Array) -> Array:
    return 0.5 * ops.erfc(-x * 0.5**0.5)


equivalent(special.gammaln)(numerics.lgamma)
equivalent(special.gamma)(numerics.gamma)


@equivalent(special.xlogy)
def xlogy(x: Array, y: Array) -> Array:
    return x * ops.log(ops.where((x == 0) & (y == 0), 1.0, y))
