"""``scipy.linalg``. This module loads once SciPy's has."""

import math
from typing import Any

import numpy as np
from scipy import linalg

from gradsight import ops
from gradsight.ops import Array
from gradsight.source.library import algebra
from gradsight.source.library.table import describe, equivalent

for _name in ("solve", "inv", "det"):
    describe(getattr(linalg, _name), op=ops.named(_name))
equivalent(linalg.norm)(algebra.norm)
equivalent(linalg.eigh)(algebra.eigh)


@equivalent(linalg.cholesky)
def cholesky(a: Array, lower: bool = False, *, check_finite: bool = True) -> Array:
    return ops.cholesky(a) if lower else ops.cholesky(a.T).T


@equivalent(linalg.cho_factor)
def cho_factor(a: Array, lower: bool = False, *, check_finite: bool = True) -> Any:
    return cholesky(a, lower), lower


@equivalent(linalg.solve_triangular)
def solve_triangular(a: Array, b: Array, trans: Any = 0, lower: bool = False, *, check_finite: bool = True) -> Array:
    triangle = ops.tril(a) if lower else ops.triu(a)
    return ops.solve(triangle if trans in (0, "N") else triangle.T, b)


@equivalent(linalg.cho_solve)
def cho_solve(c_and_lower: Any, b: Array, *, check_finite: bool = True) -> Array:
    factor, lower = c_and_lower
    low = ops.tril(factor if lower else factor.T)
    return ops.solve(low.T, ops.solve(low, b))


@equivalent(linalg.expm)
def expm(a: Array) -> Array:
    """Scaling and squaring. Below a norm of 1/2, sixteen terms of the series are exact to rounding."""
    squarings = math.ceil(math.log2(np.maximum(2 * np.linalg.norm(a), 1.0)))
    small, identity = a / 2**squarings, np.eye(a.shape[-1])
    result = identity
    for k in range(16, 0, -1):
        result = identity + small @ result / k
    for _ in range(squarings):
        result = result @ result
    return result
