"""Central differences, written apart from the library's own checker."""

import copy

import numpy as np

from gradsight import source


def moved(value, direction, step):
    if isinstance(value, dict):
        return {key: moved(value[key], direction[key], step) for key in value}
    if isinstance(value, list | tuple):
        return type(value)(moved(x, v, step) for x, v in zip(value, direction, strict=True))
    return value + step * direction


def random_like(value, rng):
    if isinstance(value, dict):
        return {key: random_like(value[key], rng) for key in value}
    if isinstance(value, list | tuple):
        return type(value)(random_like(x, rng) for x in value)
    return rng.standard_normal(np.shape(value))[()]


def inner(a, b):
    if isinstance(b, dict):
        return sum(inner(a[key], b[key]) for key in b)
    if isinstance(b, list | tuple):
        return sum(inner(x, y) for x, y in zip(a, b, strict=True))
    assert np.shape(a) == np.shape(b)
    return np.vdot(a, b)


def slope(function, args, wrt, directions, step=1e-6):
    def at(step):
        given = list(copy.deepcopy(args))
        for position, direction in zip(wrt, directions, strict=True):
            given[position] = moved(given[position], direction, step)
        return function(*given)

    return (at(step) - at(-step)) / (2 * step)


def assert_both_modes(function, args, wrt=(0,), **options):
    """The gradient and the tangent of a scalar function match central differences, and the arguments stay."""
    rng, given = np.random.default_rng(0), copy.deepcopy(args)
    *gradients, value = source.grad(function, wrt, preserve_result=True, **options)(*given)
    np.testing.assert_allclose(value, function(*copy.deepcopy(args)), rtol=1e-10)
    forward = source.jvp(function, wrt, **options)
    for _ in range(2):
        directions = tuple(random_like(args[position], rng) for position in wrt)
        expected = slope(function, args, wrt, directions)
        np.testing.assert_allclose(inner(gradients, directions), expected, 1e-5, 1e-7, equal_nan=False, err_msg="grad")
        found = forward(*given, tangents=directions)
        np.testing.assert_allclose(found, expected, 1e-5, 1e-7, equal_nan=False, err_msg="jvp")
    np.testing.assert_equal(given, args)
