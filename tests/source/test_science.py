import pytest

from tests.source.oracle import assert_both_modes
from tests.source.science import CASES, algorithms, solvers  # noqa: F401


@pytest.mark.parametrize(("function", "args", "wrt"), CASES, ids=[function.__name__ for function, *_ in CASES])
def test_both_modes_match_finite_differences(function, args, wrt):
    assert_both_modes(function, args, wrt)
