"""Reverse mode over links that PyTorch cannot differentiate."""

from gradsight.chain.autograd import arrays as arrays
from gradsight.chain.autograd.tensor import AutogradTensor

__all__ = ["AutogradTensor"]
