"""Scientific programs as people write them, with no thought of being differentiated. Each returns a number."""

import numpy as np

CASES = []
REFUSED = []
_RNG = np.random.default_rng(5)


def normal(*shape):
    return _RNG.standard_normal(shape)


def uniform(*shape):
    return _RNG.uniform(0.2, 1.0, shape)


def definite(size):
    root = normal(size, size)
    return root @ root.T + size * np.eye(size)


def case(*args, wrt=(0,), refused=None):
    """`refused` is part of the error message, for a program that is outside the language."""

    def register(function):
        REFUSED.append((function, args, refused)) if refused else CASES.append((function, args, wrt))
        return function

    return register
