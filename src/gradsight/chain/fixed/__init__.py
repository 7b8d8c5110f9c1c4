"""Fixed-point numbers in 64-bit integers."""

from gradsight.chain.fixed.tensor import FixedPrecisionTensor

__all__ = ["FixedPrecisionTensor"]
