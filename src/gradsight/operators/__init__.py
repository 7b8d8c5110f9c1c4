"""Derivative operators for physics-informed networks. The classes follow the interface of MindElec's operators."""

from gradsight.operators.columns import Grad, SecondOrderGrad
from gradsight.operators.full import Hessian, Jacobian, hessian, jacobian
from gradsight.operators.per_sample import (
    Derivatives,
    batch_hessian,
    batch_jacobian,
    biharmonic,
    curl,
    divergence,
    hvp,
    laplacian,
    value_grad_laplacian,
)

__all__ = [
    "Derivatives",
    "Grad",
    "Hessian",
    "Jacobian",
    "SecondOrderGrad",
    "batch_hessian",
    "batch_jacobian",
    "biharmonic",
    "curl",
    "divergence",
    "hessian",
    "hvp",
    "jacobian",
    "laplacian",
    "value_grad_laplacian",
]
