"""Learning, inference, finance, signals and approximation."""

import math
import operator
from functools import reduce

import numpy as np

from tests.source.science import case, definite, normal, uniform


def sigmoid(z):
    out = np.empty_like(z)
    positive = z >= 0
    out[positive] = 1 / (1 + np.exp(-z[positive]))
    e = np.exp(z[~positive])
    out[~positive] = e / (1 + e)
    return out


@case({"W": normal(8, 5), "b": normal(8)}, normal(4, 3), wrt=(0, 1))
def lstm(params, xs):
    h, c = np.zeros(2), np.zeros(2)
    hs = {}
    for t in range(len(xs)):
        i, f, o, g = np.split(params["W"] @ np.append(h, xs[t]) + params["b"], 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        hs[t] = h = sigmoid(o) * np.tanh(c)
    return sum(hs[t] @ hs[t - 1] for t in range(1, len(xs)))


@case(normal(2, 5, 5), normal(2, 2, 2, 2), wrt=(0, 1))
def convolution_by_loops(image, kernels):
    count, _, kh, kw = kernels.shape
    out = np.zeros((count, image.shape[1] - kh + 1, image.shape[2] - kw + 1))
    for k, i, j in np.ndindex(*out.shape):
        out[k, i, j] = np.sum(image[:, i : i + kh, j : j + kw] * kernels[k])
    np.maximum(out, 0, out)
    return out.reshape(count, 2, 2, 2, 2).max(axis=(2, 4)).ravel() @ np.arange(8)


@case(normal(17), normal(5, 2))
def flat_parameters(theta, x, sizes=(2, 3, 2)):
    offset = 0
    for m, n in zip(sizes, sizes[1:]):  # noqa: B905, RUF007
        W = theta[offset : offset + m * n].reshape((m, n))
        offset += W.size
        x = np.tanh(x.dot(W) + theta[offset : offset + n])
        offset += n
    return -np.log(np.exp(x) / np.exp(x).sum(1)[:, np.newaxis])[:, 0].mean()


@case(0.1, normal(6, 2), normal(6), wrt=(0, 1))
def unrolled_adam(rate, X, y):
    w = np.zeros(X.shape[1])
    m, v = np.zeros_like(w), np.zeros_like(w)
    for t in range(1, 5):
        g = X.T @ (X @ w - y) / len(y)
        m *= 0.9
        m += 0.1 * g
        v[...] = 0.99 * v + 0.01 * g**2
        w -= rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8)
    return float(np.mean((X @ w - y) ** 2))


@case(normal(8, 2), normal(2, 2), wrt=(0, 1))
def expectation_maximisation(data, means):
    means, covs, shares = list(means), [np.eye(2)] * 2, [0.5, 0.5]
    for _ in range(2):
        dens = np.column_stack(
            [
                p * np.exp(-0.5 * np.sum((data - m) @ np.linalg.inv(c) * (data - m), 1)) / np.sqrt(np.linalg.det(c))
                for p, m, c in zip(shares, means, covs, strict=True)
            ]
        )
        for k, r in enumerate(dens.T / dens.sum(1)):
            means[k] = np.average(data, axis=0, weights=r)
            covs[k] = np.cov(data.T, aweights=r, bias=True) + 0.1 * np.eye(2)
            shares[k] = r.mean()
    return np.log(dens.sum(axis=1)).sum()


@case(np.array([0.1, 0.2, 0.6]), normal(10))
def garch(params, returns):
    omega, alpha, beta = params
    variance = np.full_like(returns, np.var(returns))
    for t in range(1, len(returns)):
        variance[t] = omega + alpha * returns[t - 1] ** 2 + beta * variance[t - 1]
    if (variance <= 0).any() or not np.all(np.isfinite(variance)):
        return np.inf
    return 0.5 * (np.log(2 * np.pi * variance) + returns**2 / variance).sum()


@case(100.0, 0.2, normal(6, 4), wrt=(0, 1))
def asian_option(spot, vol, shocks):
    paths = spot * np.exp(np.cumsum((0.03 - vol**2 / 2) / 4 + vol / 2 * shocks, axis=1))
    alive = np.ones(len(paths), bool)
    for column in paths.T:
        alive &= column < 140
    payoff = (paths.mean(axis=-1) - 95).clip(0) * alive
    return payoff.mean() + np.sort(payoff)[-2:].mean() + (paths / np.maximum.accumulate(paths, 1)).min()


@case(normal(3), normal(7, 3), uniform(7))
def cox_likelihood(beta, X, times):
    order = np.argsort(-times)
    risk = X[order] @ beta
    return np.sum((np.log(np.exp(risk).cumsum()) - risk)[::2]) + np.linalg.norm(beta, ord=1)


@case(np.cumsum(uniform(6)), normal(6), wrt=(0, 1))
def cubic_spline(x, y):
    n, h = len(x), np.diff(x)
    A = np.diag(np.r_[1, 2 * (h[:-1] + h[1:]), 1]) + np.diag(np.r_[0, h[1:]], 1) + np.diag(np.r_[h[:-1], 0], -1)
    c = np.linalg.solve(A, np.concatenate(([0], 3 * np.diff(np.diff(y) / h), [0])))
    total = 0.0
    for t in (1.0, 1.7, 2.1):
        i = min(max(np.searchsorted(x, t) - 1, 0), n - 2)
        b = (y[i + 1] - y[i]) / h[i] - h[i] * (2 * c[i] + c[i + 1]) / 3
        total += np.polyval([(c[i + 1] - c[i]) / (3 * h[i]), c[i], b, y[i]], t - x[i])
    return total


@case(normal(5), 0.3, wrt=(0, 1))
def clenshaw(coefficients, x):
    b1 = b2 = 0
    for c in coefficients[:0:-1]:
        b1, b2 = c + 2 * x * b1 - b2, b1
    horner = reduce(lambda acc, c: acc * x + c, reversed(coefficients), 0)
    return (coefficients[0] + x * b1 - b2) * horner + reduce(operator.mul, coefficients)


@case(0.8, 1.3, wrt=(0, 1))
def romberg(a, b):
    def f(x):
        return np.sin(a * x) / (1 + x * x)

    R = [[0.5 * b * (f(0) + f(b))]]
    for n in range(1, 4):
        h = b / 2**n
        row = [0.5 * R[-1][0] + h * sum(f((2 * k - 1) * h) for k in range(1, 2 ** (n - 1) + 1))]
        for m, above in enumerate(R[-1], 1):
            row.append(row[-1] + (row[-1] - above) / (4**m - 1))
        R.append(row)
    return R[-1][-1]


def haar(x):
    if x.size == 1:
        return x
    even, odd = x[::2], x[1::2]
    odd -= even
    even += odd / 2
    return np.concatenate((haar(even), odd))


@case(normal(8), 0.3, wrt=(0, 1))
def wavelet_shrinkage(signal, level):
    c = haar(signal + 0)
    return np.sum((np.sign(c) * np.maximum(abs(c) - level, 0)) ** 2)


@case(normal(3), 0.3 * normal(2), normal(9), wrt=(0, 1, 2))
def recursive_filter(b, a, signal):
    inputs, outputs, energy = np.zeros(3), [0.0, 0.0], 0.0
    for sample in signal:
        inputs[1:] = inputs[:-1]
        inputs[0] = sample
        y = np.inner(b, inputs) - np.dot(a, outputs)
        outputs = [y] + outputs[:-1]  # noqa: RUF005
        energy += y * y
    return 10 * math.log10(energy)


@case(uniform(4, 4), 0.85, wrt=(0, 1))
def page_rank(links, damping):
    M = links.copy()
    M[range(4), range(4)] = 0
    M /= M.sum(0)
    rank, change = np.repeat(0.25, 4), np.inf
    while change > 1e-14:
        new = damping * M @ rank + (1 - damping) / 4
        change, rank = np.abs(new - rank).sum(), new
    return -(rank * np.log2(rank)).sum()


@case(normal(3, 2), normal(3, 2, 3), wrt=(0, 1))
def value_iteration(rewards, logits):
    P = np.exp(logits)
    P = P / P.sum(axis=-1)[:, :, None]
    V = np.zeros(3)
    for _ in range(4):
        for s in range(3):
            V[s] = max(rewards[s, a] + 0.9 * P[s, a] @ V for a in range(2))
    Q = rewards + P @ V
    return np.take_along_axis(Q, Q.argmin(1)[:, None], 1).sum() + V.max()


@case(definite(5))
def lanczos(A):
    Q, alphas, betas = np.zeros((5, 4)), [], []
    Q[0, 0] = 1
    for j in range(3):
        w = (A + A.T) @ Q[:, j]
        alphas.append(w @ Q[:, j])
        w -= Q[:, : j + 1] @ (Q[:, : j + 1].T @ w)
        betas.append(np.linalg.norm(w))
        Q[:, j + 1] = w / betas[-1]
    T = np.diag(alphas) + np.diag(betas[:-1], 1) + np.diag(betas[:-1], -1)
    return np.linalg.eigvalsh(T).max()


@case(normal(5, 3), normal(5, 3), wrt=(0, 1))
def kabsch(P, Q):
    P, Q = P - P.mean(0), Q - Q.mean(0)
    U, _, Vt = np.linalg.svd(P.T @ Q)
    if np.linalg.det(U @ Vt) < 0:
        Vt[-1, :] *= -1
    return np.sqrt(np.mean((P @ U @ Vt - Q) ** 2))


@case(normal(5, 3), normal(5), wrt=(0, 1))
def principal_regression(X, y):
    U, s, _ = np.linalg.svd(X)
    values, vectors = np.linalg.eig(X.T @ X)
    top = vectors[:, np.argmax(values)]
    return np.sum((U[:, :2].T @ y / s[:2]) ** 2) + (top @ X[0]) ** 2 + np.linalg.cond(X)


@case(normal(4, 4), 0.3, (0.4, 0.2), wrt=(0, 1, 2))
def image_warp(image, angle, shift):
    rows, cols = np.indices(image.shape)
    x = np.clip(np.cos(angle) * cols - np.sin(angle) * rows + shift[0], 0.01, 2.99)
    y = np.clip(np.sin(angle) * cols + np.cos(angle) * rows + shift[1], 0.01, 2.99)
    i, j = y.astype(np.int64), x.astype("int")
    warped = np.zeros(image.shape, dtype=image.dtype)
    for di, wy in enumerate((1 - y % 1, y % 1)):
        for dj, wx in enumerate((1 - (x - j), x - j)):
            warped += wy * wx * image[i + di, j + dj]
    return np.abs(np.diff(warped, axis=1)).sum()


@case(normal(6), np.array([2, 0, 2, 1, 0, 2]))
def group_effects(values, groups):
    buckets = {}
    for g, v in zip(groups.tolist(), values, strict=True):
        buckets.setdefault(g, []).append(v)
    means = np.array([np.mean(buckets[g]) for g in sorted(buckets)])
    best = max(buckets, key=lambda g: sum(buckets[g]))
    ranked = sorted(((m, g) for g, m in enumerate(means)), reverse=True)
    return np.sum((values - means[groups]) ** 2) + means[best] * ranked[-1][0]


@case(uniform(4), 0.7, wrt=(0, 1))
def kernel_matrix(x, scale):
    def kernel(a, b, kind="rbf", **options):
        if kind == "rbf":
            return np.exp(-((a - b) ** 2) / options["scale"])
        raise ValueError(kind)

    options = {"scale": scale}
    K = np.array([[kernel(a, b, **options) for b in x] for a in x])
    K[np.arange(4), np.arange(4)] += 0.1
    G = np.fromfunction(lambda i, j: scale ** abs(i - j), (4, 4))
    return np.linalg.slogdet(K + G).logabsdet


@case(normal(4), 0.5, wrt=(0, 1))
def polynomial_algebra(p, x):
    square = np.polymul(p, p)
    area = np.polyval(np.polyint(np.polyadd(square, p)), x)
    return area + np.polynomial.chebyshev.chebval(x, p) + np.nanprod(p) + np.choose([0, 1, 0, 1], [p, p**2]).sum()
