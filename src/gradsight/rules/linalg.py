"""Exact rules of matrix products and factorisations."""

from gradsight import ops
from gradsight.ops import Array, Shape
from gradsight.rules.table import EXACT


def transposed(x: Array) -> Array:
    return ops.swapaxes(x, -1, -2)


def mirrored(x: Array) -> Array:
    """The symmetric matrix that LAPACK sees: it reads only the lower triangle."""
    return ops.tril(x) + transposed(ops.tril(x, -1))


def folded(d: Array) -> Array:
    """The transpose of `mirrored`."""
    return ops.tril(d) + ops.tril(transposed(d), -1)


def lower_half(x: Array) -> Array:
    return 0.5 * (ops.tril(x) + ops.tril(x, -1))


def inverse_gaps(values: Array, x: Array) -> Array:
    """1 / (w[j] - w[i]) for the eigenvalues w of `x`, and 0 on the diagonal."""
    same = ops.identity_like(x)
    return (1 - same) / (values[..., None, :] - values[..., :, None] + same)


def solve_like(a: Array, d: Array, b: Array) -> Array:
    """Solve for `d`, whose last axis is a vector if `b` is one."""
    if ops.ndim(b) == 1:
        return ops.solve(a, d[..., None])[..., 0]
    return ops.solve(a, d)


@EXACT.linear(ops.matmul, 0)
def left_matrix(d: Array, y: Array, a: Array, b: Array) -> Array:
    if ops.ndim(b) == 1:
        return d * b if ops.ndim(a) == 1 else d[..., None] * b
    if ops.ndim(a) == 1:
        return b @ d if ops.ndim(b) == 2 else ops.unbroadcast((b @ d[..., None])[..., 0], ops.shape(a))
    if ops.ndim(b) == 2:
        return d @ ops.transpose(b)
    return ops.unbroadcast(d @ ops.swapaxes(b, -1, -2), ops.shape(a))


@EXACT.linear(ops.matmul, 1)
def right_matrix(d: Array, y: Array, a: Array, b: Array) -> Array:
    if ops.ndim(a) == 1:
        return d * a if ops.ndim(b) == 1 else a[:, None] * d[..., None, :]
    if ops.ndim(b) == 1:
        return d @ a if ops.ndim(a) == 2 else ops.unbroadcast(d[..., None] * a, ops.shape(b))
    if ops.ndim(a) == 2:
        return ops.transpose(a) @ d
    return ops.unbroadcast(ops.swapaxes(a, -1, -2) @ d, ops.shape(b))


@EXACT.linear(ops.contract, 1)
def left_operand(d: Array, y: Array, subscripts: str, a: Array, b: Array) -> Array:
    return ops.unbroadcast(ops.contract(ops.contract_back(subscripts, 0), d, b), ops.shape(a))


@EXACT.linear(ops.contract, 2)
def right_operand(d: Array, y: Array, subscripts: str, a: Array, b: Array) -> Array:
    return ops.unbroadcast(ops.contract(ops.contract_back(subscripts, 1), d, a), ops.shape(b))


@EXACT.linear(ops.relabel)
def relabel(d: Array, y: Array, x: Array, subscripts: str) -> Array:
    return ops.unrelabel(d, subscripts, ops.shape(x))


@EXACT.linear(ops.unrelabel)
def unrelabel(d: Array, y: Array, x: Array, subscripts: str, shape: Shape) -> Array:
    return ops.relabel(d, subscripts)


@EXACT.vjp(ops.inv)
def inv(d: Array, y: Array, x: Array) -> Array:
    return -transposed(y) @ d @ transposed(y)


@EXACT.jvp(ops.inv)
def inv_tangent(d: Array, y: Array, x: Array) -> Array:
    return -y @ d @ y


@EXACT.vjp(ops.solve, 0)
def solve_matrix(d: Array, y: Array, a: Array, b: Array) -> Array:
    back = solve_like(transposed(a), d, b)
    if ops.ndim(b) == 1:
        return -back[..., :, None] * y[..., None, :]
    return ops.unbroadcast(-back @ transposed(y), ops.shape(a))


@EXACT.jvp(ops.solve, 0)
def solve_matrix_tangent(d: Array, y: Array, a: Array, b: Array) -> Array:
    if ops.ndim(b) == 1:
        return -ops.solve(a, d @ y[..., None])[..., 0]
    return -ops.solve(a, d @ y)


@EXACT.linear(ops.solve, 1)
def solve_right_side(d: Array, y: Array, a: Array, b: Array) -> Array:
    return ops.unbroadcast(solve_like(transposed(a), d, b), ops.shape(b))


@EXACT.vjp(ops.det)
def det(d: Array, y: Array, x: Array) -> Array:
    return ops.unreduce(d, ops.shape(x), (-2, -1), False) * ops.cofactors(x)


@EXACT.jvp(ops.det)
def det_tangent(d: Array, y: Array, x: Array) -> Array:
    return ops.sum(d * ops.cofactors(x), (-2, -1))


@EXACT.vjp(ops.cofactors)
@EXACT.jvp(ops.cofactors)
def cofactors(d: Array, y: Array, x: Array) -> Array:
    return ops.cofactors_slope(x, d)  # a Hessian, so its own transpose


@EXACT.vjp(ops.logabsdet)
def logabsdet(d: Array, y: Array, x: Array) -> Array:
    return ops.unreduce(d, ops.shape(x), (-2, -1), False) * transposed(ops.inv(x))


@EXACT.jvp(ops.logabsdet)
def logabsdet_tangent(d: Array, y: Array, x: Array) -> Array:
    return ops.sum(d * transposed(ops.inv(x)), (-2, -1))


@EXACT.vjp(ops.cholesky)
def cholesky(d: Array, y: Array, x: Array) -> Array:
    # Murray, "Differentiation of the Cholesky decomposition" (2016).
    inverse = ops.inv(y)
    return folded(transposed(inverse) @ lower_half(transposed(y) @ d) @ inverse)


@EXACT.jvp(ops.cholesky)
def cholesky_tangent(d: Array, y: Array, x: Array) -> Array:
    inverse = ops.inv(y)
    return y @ lower_half(inverse @ mirrored(d) @ transposed(inverse))


@EXACT.vjp(ops.eigvalsh)
def eigvalsh(d: Array, y: Array, x: Array) -> Array:
    vectors = ops.eigenvectors(x)
    return folded((vectors * d[..., None, :]) @ transposed(vectors))


@EXACT.jvp(ops.eigvalsh)
def eigvalsh_tangent(d: Array, y: Array, x: Array) -> Array:
    vectors = ops.eigenvectors(x)
    return ops.sum(vectors * (mirrored(d) @ vectors), -2)


@EXACT.vjp(ops.eigenvectors)
def eigenvectors(d: Array, y: Array, x: Array) -> Array:
    return folded(y @ (inverse_gaps(ops.eigvalsh(x), x) * (transposed(y) @ d)) @ transposed(y))


@EXACT.jvp(ops.eigenvectors)
def eigenvectors_tangent(d: Array, y: Array, x: Array) -> Array:
    return y @ (inverse_gaps(ops.eigvalsh(x), x) * (transposed(y) @ mirrored(d) @ y))


@EXACT.vjp(ops.real_eigvals)
def real_eigvals(d: Array, y: Array, x: Array) -> Array:
    rows = transposed(ops.right_eigenvectors(x))
    return ops.solve(rows, d[..., :, None] * rows)


@EXACT.jvp(ops.real_eigvals)
def real_eigvals_tangent(d: Array, y: Array, x: Array) -> Array:
    vectors = ops.right_eigenvectors(x)
    return ops.sum(ops.solve(vectors, d @ vectors) * ops.identity_like(x), -1)


def across(change: Array, vectors: Array) -> Array:
    """The part of `change` that leaves the length of each column of `vectors` at 1."""
    return change - vectors * ops.sum(vectors * change, -2, True)


@EXACT.vjp(ops.right_eigenvectors)
def right_eigenvectors(d: Array, y: Array, x: Array) -> Array:
    inner = inverse_gaps(ops.real_eigvals(x), x) * (transposed(y) @ across(d, y))
    return ops.solve(transposed(y), inner @ transposed(y))


@EXACT.jvp(ops.right_eigenvectors)
def right_eigenvectors_tangent(d: Array, y: Array, x: Array) -> Array:
    return across(y @ (inverse_gaps(ops.real_eigvals(x), x) * ops.solve(y, d @ y)), y)


@EXACT.vjp(ops.svdvals)
def svdvals(d: Array, y: Array, x: Array) -> Array:
    u = ops.singular_vectors(x)
    return (u * (d / y)[..., None, :]) @ (transposed(u) @ x)


@EXACT.jvp(ops.svdvals)
def svdvals_tangent(d: Array, y: Array, x: Array) -> Array:
    rows = transposed(ops.singular_vectors(x))
    return ops.sum((rows @ d) * (rows @ x), -1) / y


def turned(change: Array, u: Array, x: Array) -> Array:
    """How the eigenvectors `u` of x x' answer `change`, a change of x x' times `u`."""
    squares, same = ops.svdvals(x) ** 2, ops.identity_like(transposed(u) @ u)
    inner = transposed(u) @ change
    gaps = (1 - same) / (squares[..., None, :] - squares[..., :, None] + same)
    return u @ (gaps * inner) + (change - u @ inner) / squares[..., None, :]


@EXACT.vjp(ops.singular_vectors)
def singular_vectors(d: Array, y: Array, x: Array) -> Array:
    half = turned(d, y, x) @ transposed(y)
    return (half + transposed(half)) @ x


@EXACT.jvp(ops.singular_vectors)
def singular_vectors_tangent(d: Array, y: Array, x: Array) -> Array:
    half = d @ transposed(x)
    return turned((half + transposed(half)) @ y, y, x)


@EXACT.vjp(ops.orthonormal)
def orthonormal(d: Array, y: Array, x: Array) -> Array:
    inner = transposed(y) @ d
    return (d + y @ (ops.tril(inner - transposed(inner), -1) - inner)) @ ops.inv(transposed(x) @ y)


@EXACT.jvp(ops.orthonormal)
def orthonormal_tangent(d: Array, y: Array, x: Array) -> Array:
    scaled = d @ ops.inv(transposed(y) @ x)
    inner = transposed(y) @ scaled
    lower = ops.tril(inner, -1)
    return scaled + y @ (lower - transposed(lower) - inner)
