"""Operators on each sample of a batch, at a cost linear in the batch.

`model` maps `x` of shape (batch, n) to shape (batch, m), and must treat each row alone. `coords` lists the columns of
`x` to differentiate by; the default is all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradsight.errors import GradsightError
from gradsight.operators import reverse
from gradsight.operators.arguments import (
    Coordinates,
    Model,
    Weights,
    check_chunk_size,
    check_coordinates,
    check_field,
    check_points,
    check_real,
    check_weights,
)
from gradsight.operators.crosscheck import crosscheck
from gradsight.operators.field import Field, only_output
from gradsight.operators.graph import vjp
from gradsight.operators.jets import Basis
from gradsight.operators.memory import require_room
from gradsight.operators.run import differentiating, evaluate


class Derivatives(NamedTuple):
    """`value` and `laplacian` have shape (batch, m). `gradient` has shape (batch, m, n)."""

    value: Tensor
    gradient: Tensor
    laplacian: Tensor


def _field(model: Model, x: Tensor, wanted: bool, order: int, weights: Tensor | None = None) -> Field:
    run = evaluate(model, [x], [0], wanted=wanted, per_sample=True)
    run.keep_graph |= wanted and weights is not None and weights.requires_grad
    return Field.of(run, order)


def _columns(x: Tensor, coords: Coordinates) -> list[int]:
    return check_coordinates(coords, check_points("x", x).shape[1])


def _basis(x: Tensor, coords: Coordinates, weights: Weights) -> Basis:
    columns = _columns(x, coords)
    return Basis(columns, True, check_weights(weights, len(columns), x))


def laplacian(model: Model, x: Tensor, coords: Coordinates = None, weights: Weights = None) -> Tensor:
    """The sum over `coords` of `weights` times the second derivative. Shape (batch, m).

    `weights` has one number for each coordinate, or a row of them for each sample: ``[1, -c**2]`` gives the wave
    operator on (t, x).
    """
    with differentiating() as wanted:
        basis = _basis(x, coords, weights)
        field = _field(model, x, wanted, 2, basis.weights)
        return field.run.finish(field.laplacian(basis, graph=field.run.keep_graph))


def value_grad_laplacian(model: Model, x: Tensor, coords: Coordinates = None, weights: Weights = None) -> Derivatives:
    """Value, gradient and Laplacian from one pass. `coords` and `weights` shape the Laplacian only."""
    with differentiating() as wanted:
        basis = _basis(x, coords, weights)
        field = _field(model, x, wanted, 2, basis.weights)
        derivatives = field.jacobian_and_laplacian(basis, graph=field.run.keep_graph)
        return Derivatives(*map(field.run.finish, (field.value, *derivatives)))


def biharmonic(model: Model, x: Tensor, coords: Coordinates = None) -> Tensor:
    """The Laplacian of the Laplacian. Shape (batch, m)."""
    with differentiating() as wanted:
        basis = _basis(x, coords, None)
        field = _field(model, x, wanted, 4)
        gradients = field.gradients(field.laplacian(basis, graph=True))
        return field.run.finish(reverse.nested_laplacian(gradients, field.x, basis, graph=field.run.keep_graph))


def batch_jacobian(model: Model, x: Tensor, coords: Coordinates = None, *, chunk_size: int | None = None) -> Tensor:
    """Each sample's Jacobian. Shape (batch, m, coordinates). `chunk_size` limits the passes that run at once."""
    columns, chunk_size = _columns(x, coords), check_chunk_size(chunk_size)
    with differentiating() as wanted:
        field = _field(model, x, wanted, 1)
        require_room("Jacobian", [(*field.value.shape, len(columns))], x)
        return field.run.finish(field.jacobian(columns, chunk_size, graph=field.run.keep_graph))


def batch_hessian(model: Model, x: Tensor, coords: Coordinates = None, *, chunk_size: int | None = None) -> Tensor:
    """Each sample's Hessian. Shape (batch, m, coordinates, coordinates)."""
    columns, chunk_size = _columns(x, coords), check_chunk_size(chunk_size)
    with differentiating() as wanted:
        field = _field(model, x, wanted, 2)
        require_room("Hessian", [(*field.value.shape, len(columns), len(columns))], x)
        size, graph = field.chunk_size(chunk_size), field.run.keep_graph
        hessians = [
            reverse.jacobian_rows(gradient[:, columns], field.x, size, graph=graph)[..., columns]
            for gradient in field.gradients(field.value)
        ]
        return field.run.finish(torch.stack(hessians, 1))


def _square_jacobian(name: str, model: Model, x: Tensor, columns: list[int]) -> Tensor:
    jacobian = batch_jacobian(model, x, columns)
    if jacobian.shape[1] != len(columns):
        raise GradsightError(
            f"{name} needs one output for each coordinate, but the model has {jacobian.shape[1]} outputs for "
            f"{len(columns)} coordinates. Choose columns of x with coords, or slice the model's output."
        )
    return jacobian


def divergence(model: Model, x: Tensor, coords: Coordinates = None) -> Tensor:
    """The sum of the derivatives of output `i` by `coords[i]`. Shape (batch, 1)."""
    return _square_jacobian("divergence", model, x, _columns(x, coords)).diagonal(0, 1, 2).sum(1, keepdim=True)


def curl(model: Model, x: Tensor, coords: Coordinates = None) -> Tensor:
    """The curl of a vector field: shape (batch, 3) for three coordinates, and (batch, 1) for two."""
    columns = _columns(x, coords)
    if len(columns) not in (2, 3):
        raise GradsightError(f"curl needs 2 or 3 coordinates, not {len(columns)}. Choose columns of x with coords.")
    jacobian = _square_jacobian("curl", model, x, columns)
    planes = [(0, 1)] if len(columns) == 2 else [(1, 2), (2, 0), (0, 1)]
    return torch.stack([jacobian[:, j, i] - jacobian[:, i, j] for i, j in planes], 1)


def hvp(model: Model, x: Tensor, v: Tensor) -> Tensor:
    """The Hessian times `v`, without forming the Hessian. `v` has the shape of `x`.

    An output of shape (batch, m) gives (batch, m, n), and one of shape (batch,) gives (batch, n). A scalar output gives
    the shape of `x`, which may then have any rank.
    """
    if check_real("v", v).shape != check_real("x", x).shape:
        raise GradsightError(f"v must have the shape of x, {tuple(x.shape)}, not {tuple(v.shape)}.")
    with differentiating() as wanted:
        v = v.to(x).clone()
        run = evaluate(model, [x], [0], wanted=wanted, per_sample=False)
        run.keep_graph |= wanted and v.requires_grad
        y, (root,) = check_real("The model's output", only_output(run)), run.roots
        if y.ndim == 0:
            crosscheck(run, 2)
            return run.finish(vjp(vjp(y, root, torch.ones_like(y)), root, v, graph=run.keep_graph))
        field = Field(run, check_field("The model's output", y, len(check_points("x", x)), flat=True), 2)
        products = [vjp(gradient, root, v, graph=run.keep_graph) for gradient in field.gradients(field.value)]
        return run.finish(products[0] if y.ndim == 1 else torch.stack(products, 1))
