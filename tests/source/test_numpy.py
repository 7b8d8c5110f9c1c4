"""NumPy's functions, each against the function itself and finite differences."""

import numpy as np
import pytest
from scipy import linalg, special

from gradsight import source

RNG = np.random.default_rng(1)
M, V = RNG.uniform(0.2, 1, (3, 4)), RNG.uniform(0.2, 1, 4)
RANGE, PEAKED = range(4), np.vectorize(lambda t: t * t if t > 0.5 else -t)
CALLS = [
    lambda m, v: (m / v, v**m, 2.0**m, np.maximum(v, m), m % v, np.arctan2(m, v[0])),
    lambda m, v: (np.dot(m, v), np.dot(2.0, v), np.dot(m, np.stack([m.T, m.T])), np.inner(m, m), np.vdot(m, m)),
    lambda m, v: (np.tensordot(m, m, (0, 0)), np.kron(m, v), np.cross(m[:, 0], v[1:]), np.trace(m, 1), m.trace()),
    lambda m, v: (np.einsum("ij,j,ik", m, v, m), np.einsum("ii", m[:, :3]), np.einsum("...j,j->...", m, v)),
    lambda m, v: (np.einsum("ij,k->k", m, v), np.einsum("ij->ji", m), np.diag(v, 1), np.diag(m, -1), np.tril(m)),
    lambda m, v: (m.sum(axis=(-1, -2)), m.max(1), m.mean(0, keepdims=True), m.prod(0), m.cumsum(), np.cumprod(m, 1)),
    lambda m, v: (m.var(ddof=1), np.std(m, 0), np.average(m, 1, v), np.ptp(m), np.sum(m, dtype=float), np.cov(m)),
    lambda m, v: (np.median(m), np.median(m, axis=(0,), keepdims=True), np.percentile(m, [10, 80], axis=1)),
    lambda m, v: (np.sort(m, 0), np.sort(m, None), np.roll(m, (1, 2), (0, 1)), np.flip(m), np.rot90(m), m[::-1].T),
    lambda m, v: (np.pad(m, 1), np.pad(m, ((0, 2), (1, 0)), mode="reflect"), np.pad(v, 1, constant_values=v[:2])),
    lambda m, v: (
        np.tile(v, (2, 2)),
        m.repeat(2, axis=0),
        np.take(m, [0, 0, 5]),
        np.delete(v, 1),
        np.insert(v, 1, m[0, 0]),
    ),
    lambda m, v: (np.hstack([v, 1.0, m[0]]), np.vstack((m, v)), np.column_stack([v, v]), np.append(m, v), np.r_[0, v]),
    lambda m, v: (np.block([[m, m], [v, v]]), np.concatenate(m), np.concatenate([v, [1.0]]), np.stack(m, 1)),
    lambda m, v: (np.squeeze(m[None, :, None]), m.reshape(2, -1, order="F"), m.flatten(), m.transpose(1, 0)),
    lambda m, v: (np.clip(m, 0.4, v), m.clip(min=0.5), np.where(m > 0.5, m, v), np.select([m > 0.6], [m], v[0])),
    lambda m, v: (
        np.diff(m, axis=0, prepend=v[0]),
        np.gradient(m, 0.5),
        np.gradient(v, np.cumsum(v)),
        np.trapezoid(m, v),
    ),
    lambda m, v: (np.interp(m, [0.3, 0.5, 0.7, 0.9], v), np.polyval(v, m), np.linspace(v[0], 2, 5), np.vander(v)),
    lambda m, v: (np.convolve(m[0, :2], v), np.convolve(v, v[:2], "same"), np.correlate(v[:2], v, "same")),
    lambda m, v: (np.meshgrid(v, m[0]), np.subtract.outer(v, m), np.full(2, v[0]), np.full_like(m, v[1]), np.sinc(m)),
    lambda m, v: (np.bincount(np.array([0, 2, 2, 1]), v), np.logaddexp.reduce(v), np.nanmean(m), np.deg2rad(v)),
    lambda m, v: (m.astype(float), np.asarray(v, dtype=np.float64), np.array([[v[0], 1], [2, v[1]]]), v.tolist()),
    lambda m, v: [np.linalg.norm(x, order) for x in (m, v) for order in (1, 2, np.inf)],
    lambda m, v: (
        np.linalg.inv(m @ m.T),
        np.linalg.det(m[:, 1:]),
        np.linalg.slogdet(m[:, 1:])[1],
        np.linalg.eigh(m @ m.T),
    ),
    lambda m, v: (np.linalg.qr(m), np.linalg.svd(m, full_matrices=False), np.linalg.lstsq(m.T, v, rcond=None)[:2]),
    lambda m, v: (np.linalg.matrix_power(m[:, 1:], 3), np.linalg.multi_dot([m, m.T, m]), np.linalg.pinv(m)),
    lambda m, v: (np.apply_along_axis(np.cumsum, 0, m), np.lib.stride_tricks.sliding_window_view(v, 2), np.corrcoef(m)),
    lambda m, v: (special.expit(m), special.logsumexp(m, axis=0), special.softmax(v), special.erf(v)),
    lambda m, v: (np.where([True, False] * 2, v, m), np.where([1, 0, 0, 1], 2.0, v), np.dot(RANGE, v), v * RANGE),
    lambda m, v: (np.c_[v], np.c_[v, m.T], np.r_[m], np.unstack(m), np.linspace(0, v[0], 3, retstep=True)),
    lambda m, v: (np.linalg.svd(m), np.linalg.svd(m.T), np.linalg.eig(np.diag(v[1:] + np.arange(0, 6, 2)) + m[:, 1:])),
    lambda m, v: (np.linalg.trace(m), np.linalg.vector_norm(m, ord=3), np.linalg.matrix_norm(m), PEAKED(m)),
    lambda m, v: (np.random.default_rng(0).normal(v, m), np.random.RandomState(0).uniform(0, v[0], size=2)),
    lambda m, v: (linalg.expm(m @ m.T), linalg.cho_solve(linalg.cho_factor(m @ m.T), v[1:]), special.gammaln(v)),
    lambda m, v: (linalg.solve_triangular(m[:, 1:], v[1:], lower=True), special.xlogy(m, v), special.ndtr(v)),
]


@pytest.mark.parametrize("function", CALLS, ids=lambda function: f"line{function.__code__.co_firstlineno}")
def test_value_and_derivatives(function):
    value = source.jvp(function, (0, 1), preserve_result=True)(M, V, M, V)[1]
    for found, expected in zip(*map(source.runtime.leaves, (value, function(M, V))), strict=True):
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, atol=1e-9)
    source.check_gradients(function, (M, V), (0, 1))
