"""Derivatives as readable source code. See docs/source.md."""

from gradsight.ops import register_array_type
from gradsight.source.api import autodiff, grad, jvp, vjp
from gradsight.source.bridge import as_torch
from gradsight.source.checking import check_gradients
from gradsight.source.derivative import Derivative
from gradsight.source.library import equivalent
from gradsight.source.templates import adjoint, d, insert_grad_of, tangent_

__all__ = [
    "Derivative",
    "adjoint",
    "as_torch",
    "autodiff",
    "check_gradients",
    "d",
    "equivalent",
    "grad",
    "insert_grad_of",
    "jvp",
    "register_array_type",
    "tangent_",
    "vjp",
]
