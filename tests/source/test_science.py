import pytest

from gradsight import GradsightError, source
from tests.source.oracle import assert_both_modes
from tests.source.science import CASES, REFUSED, algorithms, idioms, learning, methods, physics, solvers, structures  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero", "ignore:A slope is infinite")


@pytest.mark.parametrize(("function", "args", "wrt"), CASES, ids=[function.__name__ for function, *_ in CASES])
def test_both_modes_match_finite_differences(function, args, wrt):
    assert_both_modes(function, args, wrt)


@pytest.mark.parametrize(("function", "args", "reason"), REFUSED, ids=[function.__name__ for function, *_ in REFUSED])
def test_programs_outside_the_language_are_refused(function, args, reason):
    with pytest.raises(GradsightError, match=reason):
        source.grad(function)(*args)
