import numpy as np
import pytest

from gradsight import source
from tests.source.programs import PROGRAMS

X = np.array([0.31, 0.84, 0.52, 0.97, 0.23, 0.68])
every_program = pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)


@every_program
def test_both_modes_match_finite_differences(function):
    x = X.copy()
    source.check_gradients(function, (x, 0.7), (0, 1))
    np.testing.assert_array_equal(x, X)
    assert source.grad(function, 1, preserve_result=True)(x, 0.7)[1] == pytest.approx(function(X.copy(), 0.7))


@every_program
def test_the_output_can_be_transformed_again(function):
    source.check_gradients(source.grad(function, (0, 1)), (X, 0.7), (0, 1))


@every_program
def test_saved_source_runs_for_any_rank(function):
    derivative = source.grad(function, (0, 1))
    saved = {}
    exec(derivative.source, saved)
    for found, expected in zip(saved[derivative.__name__](X, 0.7), derivative(X, 0.7), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
