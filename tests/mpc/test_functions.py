"""Non-linear functions and selections, against plain PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from gradsight.mpc import EXP_CEILING, Ranges
from gradsight.mpc.functions import POLYNOMIALS
from tests.mpc.parties import UNIT, compute, on_grid

MAGNITUDES = torch.logspace(-2, 4, 1201, dtype=torch.float64)
SIGNED = torch.cat([MAGNITUDES, -MAGNITUDES])
WITH_ZERO = torch.cat([SIGNED, torch.linspace(-16, 16, 1025)])
CASES = {
    "reciprocal": SIGNED,
    "log": MAGNITUDES,
    "sqrt": torch.cat([MAGNITUDES, torch.zeros(1)]),
    "rsqrt": MAGNITUDES,
    "exp": torch.cat([-MAGNITUDES, torch.linspace(-25, EXP_CEILING, 999), torch.tensor([-1e12])]),
    "erf": WITH_ZERO,
    "sigmoid": WITH_ZERO,
    "tanh": WITH_ZERO,
    "gelu": WITH_ZERO,
}


def plain(name):
    return getattr(torch, name, None) or getattr(F, name)


def assert_within(result, truth, relative=0.01, absolute=2e-4):
    excess = (result - truth).abs() / (relative * truth.abs()).clamp(min=absolute)
    assert excess.max() <= 1, f"{result.flatten()[excess.argmax()]} for {truth.flatten()[excess.argmax()]}"


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_functions_keep_their_promise(name, count):
    result = compute(name, CASES[name], count=count)
    assert_within(result, plain(name)(CASES[name]))
    assert_within(result, plain(name)(on_grid(CASES[name])), 1e-4, 5e-5)  # nearly all the error is the input's rounding


@pytest.mark.parametrize("unit", [1000, 10**6, 2**10, 2**20, 2**24])
@pytest.mark.parametrize("name", CASES)
def test_functions_work_at_other_precisions(name, unit):
    x = on_grid(CASES[name][::7], unit)
    x = x[(x.abs() < Ranges(unit).product) & (plain(name)(x).abs() < Ranges(unit).product)]
    assert_within(compute(name, x, unit=unit), plain(name)(x), 1e-4, max(3 / unit, 5e-5))


@pytest.mark.parametrize("name", ["log", "sqrt", "rsqrt", "reciprocal"])
def test_functions_hold_at_every_power_of_two_in_range(name):
    powers = 2.0 ** torch.arange(-15, 28, dtype=torch.float64)
    x = torch.cat([powers - 1 / UNIT, powers, powers + 1 / UNIT, torch.tensor([Ranges(UNIT).product - 16])])
    assert_within(compute(name, x), plain(name)(x), 1e-4, 5e-5)


def test_gelu_through_tanh():
    assert_within(
        compute("gelu", WITH_ZERO, approximate="tanh"), F.gelu(on_grid(WITH_ZERO), approximate="tanh"), 0, 5e-5
    )


def test_division_holds_for_every_pair_of_magnitudes():
    x, y = SIGNED[::25, None], SIGNED[None, ::24]
    assert_within(compute("div", x, y), x / y)
    assert_within(compute("div", x, public=[y]), x / y)
    large = torch.tensor([Ranges(UNIT).divisor], dtype=torch.float64)
    assert_within(compute("div", 20 * large, large), torch.tensor([20.0]))


@pytest.mark.parametrize("factor", [1e-9, 1e-5, 0.003, -0.9, 1 / 3, 1234.567, 7.0, 0.0])
def test_a_public_factor_keeps_its_own_precision(factor):
    x = on_grid(SIGNED)
    assert_within(compute("mul", x, public=[factor]), x * factor, 4e-5, 4e-5)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_over_a_thousand_classes(name):
    generator = torch.Generator().manual_seed(0)
    spread = torch.rand(4, 1000, generator=generator, dtype=torch.float64) * 2 - 1
    flat = torch.tensor([[100.0], [-100.0], [-100.0]]).repeat(1, 1000)
    flat[2, 7] = 100
    logits = on_grid(torch.cat([spread * torch.tensor([[100], [10], [1], [0.01]]), flat]))
    assert_within(compute(name, logits, dim=1), plain(name)(logits, 1), 0, 5e-5)


def test_no_coefficient_is_near_a_rounding_tie():
    """Parties on machines whose maths libraries differ in the last bits must still use the same integers."""
    for name, polynomial in POLYNOMIALS.items():
        assert np.abs(polynomial.coefficients % 1 - 0.5).min() > 0.004, name


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("options", [{}, {"dim": 0}, {"dim": -1, "keepdim": True}, {"dim": 1}])
def test_extremes_and_the_first_of_ties(name, options):
    x = torch.randint(-2, 3, (7, 1, 10), generator=torch.Generator().manual_seed(1)).double() / UNIT
    expected = plain(name)(x, **options)
    expected = [part.double() for part in expected] if isinstance(expected, tuple) else expected.double()
    torch.testing.assert_close(compute(name, x, count=3, **options), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 3), "stride": (3, 2), "ceil_mode": True},
        {"kernel_size": [3], "stride": 1, "dilation": (2, 1), "padding": (0, 1)},
    ],
)
@pytest.mark.parametrize("shape", [(2, 3, 7, 8), (2, 6, 5)])
def test_max_pooling(options, shape):
    x = -torch.randint(1, 9, shape, generator=torch.Generator().manual_seed(2)).double()
    values, positions = F.max_pool2d(x, **options, return_indices=True)
    assert torch.equal(compute("max_pool2d", x, **options), values)
    pooled = compute("max_pool2d", x, **options, return_indices=True)
    assert torch.equal(pooled[0], values)
    assert torch.equal(pooled[1].long(), positions)
