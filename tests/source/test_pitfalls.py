"""Cases that Google's Tangent got wrong, against Jacobians in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradsight import source

A, ROW = np.array([[1.0, 2.0, 4.0], [3.0, 0.5, 4.5]]), np.array([2.0, 1.0, 3.0])
BLOCK = np.arange(24.0).reshape(2, 3, 4)
SINGULAR = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]])
CASES = {
    "a broadcast divisor": (lambda b: np.sum(A / b), ROW, -A.sum(0) / ROW**2),
    "a broadcast dividend": (lambda b: np.sum(b / A), ROW[None], (1 / A).sum(0, keepdims=True)),
    "a broadcast base": (lambda b: np.sum(b**A), ROW, (A * ROW ** (A - 1)).sum(0)),
    "a broadcast exponent": (lambda b: np.sum(A**b), ROW, (A**ROW * np.log(A)).sum(0)),
    "a broadcast maximum": (lambda b: np.sum(np.maximum(A, b)), ROW, [1, 1, 0]),
    "the exponent": (lambda p: 3.0**p, 2.0, 9 * np.log(3)),
    "the exponent of zero": (lambda p: np.sum(np.array([0.0, 2.0]) ** p), 2.0, 4 * np.log(2)),
    "a tie in max": (lambda x: np.max(x), np.array([3.0, 1.0, 3.0]), [0.5, 0, 0.5]),
    "a tie in min along an axis": (lambda x: x.min(1).sum(), np.array([[1.0, 1], [2, 0]]), [[0.5, 0.5], [0, 1]]),
    "a tie in maximum": (lambda x: np.sum(np.maximum(x, 2.0)), ROW, [0.5, 0, 1]),
    "maximum of a value and itself": (lambda x: np.maximum(x, x), 2.0, 1),
    "a max reduction": (lambda x: np.max(x, axis=0) @ ROW, A, [[0, 1, 0], [2, 0, 3]]),
    "negative axes in sum": (lambda x: np.sum(x, (-1, -3)) @ ROW, BLOCK, ROW[:, None] + 0 * BLOCK),
    "negative axes in mean": (lambda x: np.mean(x, (-3, -1)) @ ROW, BLOCK, ROW[:, None] / 8 + 0 * BLOCK),
    "negative axes in max": (lambda x: np.max(x, (-2, -1)).sum(), BLOCK, BLOCK % 12 == 11),
    "squeeze with no axis": (lambda x: np.squeeze(x) @ ROW, np.ones((1, 3, 1)), ROW[None, :, None]),
    "a repeated index": (lambda x: x[[0, 0, 1]] @ ROW, ROW, [3, 3, 0]),
    "det of a singular matrix": (lambda m: np.linalg.det(m), SINGULAR, [[-3, 6, -3], [6, -12, 6], [-3, 6, -3]]),
    "prod with a zero": (lambda x: np.prod(x), np.array([2.0, 0.0, 3.0]), [0, 6, 0]),
}


@pytest.mark.parametrize(("function", "x", "expected"), CASES.values(), ids=list(CASES))
def test_both_modes(function, x, expected):
    gradient, forward = source.grad(function)(x), source.jvp(function)
    assert np.shape(gradient) == np.shape(x)
    assert_allclose(gradient, np.array(expected, float), atol=1e-12)
    tangents = [forward(x, unit.reshape(np.shape(x))[()]) for unit in np.eye(np.size(x))]
    assert_allclose(tangents, np.ravel(expected).astype(float), atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_number_format_stays(dtype):
    def f(x):
        return np.mean(np.maximum(x, 0) ** 2 / 3) + np.max(x)

    x = np.array([0.1, 0.2, 0.7], dtype)
    gradient, tangent = source.grad(f)(x), source.jvp(f)(x, np.ones_like(x))
    assert gradient.dtype == np.asarray(tangent).dtype == dtype
    assert_allclose(gradient, 2 * x / 9 + [0, 0, 1], rtol=4 * np.finfo(dtype).eps)
