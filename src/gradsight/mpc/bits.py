"""Bit slicing, so that one machine word works on the same bit of 64 numbers."""

import numpy as np

from gradsight.mpc.randomness import Words

_SWAPS = [(width, sum(1 << bit for bit in range(64) if not bit & width)) for width in (32, 16, 8, 4, 2, 1)]
_LIFTS = np.arange(63, -1, -1, dtype=np.int64)[:, None]


def bit_planes(numbers: Words) -> Words:
    """Transpose each column of a (64, n) array as a square of bits: row ``b`` of the result holds every bit ``b``."""
    planes = numbers.copy()
    for width, mask in _SWAPS:
        pairs = planes.reshape(32 // width, 2, -1)
        upper, lower = pairs[:, 0], pairs[:, 1]
        moved = upper >> width
        moved ^= lower
        moved &= mask
        lower ^= moved
        moved <<= width
        upper ^= moved
    return planes


def spread(plane: Words) -> Words:
    """One plane as a (64, n) array that is -1 (all ones) where the plane has a bit, and 0 elsewhere."""
    masks = plane << _LIFTS
    masks >>= 63
    return masks
