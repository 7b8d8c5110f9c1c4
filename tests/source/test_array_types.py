"""Array types that plug in through public registration: TensorFlow's, and one made here."""

import importlib.util
import operator
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradsight import GradsightError, ops, source


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is None, reason="needs gradsight[tensorflow]")
def test_tensorflow():
    script = Path(__file__).with_name("tensorflow_checks.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


class Grid:
    """An array that NumPy cannot work on."""

    __array_ufunc__ = None

    def __init__(self, values):
        self.values = np.asarray(values)

    def __add__(self, other):
        return Grid(self.values + getattr(other, "values", other))

    def __mul__(self, other):
        return Grid(self.values * getattr(other, "values", other))

    __radd__, __rmul__ = __add__, __mul__


def sine(x):
    return Grid(np.sin(x.values))


def total(x, axis=None, keepdims=False):
    return Grid(np.sum(x.values, axis, keepdims=keepdims))


def peak(x):
    return float(x.values.max())


source.register_array_type(
    Grid,
    shape=lambda x: x.values.shape,
    zeros_like=lambda x: Grid(np.zeros_like(x.values)),
    add=operator.add,
    unbroadcast=lambda d, shape: Grid(ops.unbroadcast(d.values, shape)),
    unreduce=lambda d, *how: Grid(ops.unreduce(d.values, *how)),
    non_differentiable=[peak],
    operations={"sin": sine, "cos": lambda x: Grid(np.cos(x.values)), "sum": total},
)
source.equivalent(sine)(lambda x: ops.sin(x))
source.equivalent(total)(lambda x, axis=None: ops.sum(x, axis))
A, B = np.array([[0.5, 1.0, 2.0], [0.1, 0.2, 0.3]]), np.array([1.0, 2.0, 3.0])


def f(a, b):
    return total(total(sine(a * b) + b, 0) * peak(b))


def test_a_new_type_gets_both_modes():
    by_a, by_b = 3 * np.cos(A * B) * B, 3 * (np.cos(A * B) * A + 1).sum(0)
    gradients = source.grad(f, (0, 1))(Grid(A), Grid(B))
    assert_allclose(gradients[0].values, by_a)
    assert_allclose(gradients[1].values, by_b)
    assert_allclose(source.jvp(f, (0, 1))(Grid(A), Grid(B), Grid(A), Grid(B)).values, np.vdot(by_a, A) + by_b @ B)


def test_a_missing_operation_says_where_to_add_it():
    with pytest.raises(GradsightError, match=r"Grid arrays have no 'exp'.*register_array_type"):
        source.grad(lambda a: total(ops.exp(a)))(Grid(A))
