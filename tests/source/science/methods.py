"""Textbook methods, written with helpers, early exits and updates in place."""

import math

import numpy as np

from tests.source.science import case, definite, normal, uniform


def givens(a, b):
    if b == 0:
        return 1, 0
    r = math.hypot(a, b)
    return a / r, -b / r


@case(normal(4, 3), normal(4), wrt=(0, 1))
def givens_least_squares(A, b):
    R = np.hstack([A, b[:, None]])
    m, n = A.shape
    for j in range(n):
        for i in range(m - 1, j, -1):
            c, s = givens(R[i - 1, j], R[i, j])
            R[i - 1 : i + 1, j:] = np.array([[c, -s], [s, c]]) @ R[i - 1 : i + 1, j:]
    return R[-1, -1] ** 2


def line_search(f, x, direction, slope, step=1.0):
    start = f(x)
    while True:
        if f(x + step * direction) <= start + 1e-4 * step * slope:
            return step
        step /= 2


@case(definite(3), normal(3), wrt=(0, 1))
def quasi_newton(A, b):
    f, g = (lambda x: 0.5 * x @ A @ x - b @ x), (lambda x: 0.5 * (A + A.T) @ x - b)
    x, H = np.zeros(len(b)), np.eye(len(b))
    for _ in range(2):
        p = -H @ g(x)
        s = line_search(f, x, p, g(x) @ p) * p
        y = g(x + s) - g(x)
        V = np.eye(len(b)) - np.outer(s, y) / (y @ s)
        H = V @ H @ V.T + s[:, None] * s[None, :] / (y @ s)
        x += s
    return f(x)


@case(normal(3, 2), 0.6, wrt=(0, 1))
def simplex_search(start, a):
    def f(p):
        return (a - p[0]) ** 2 + 3 * (p[1] - p[0] ** 2) ** 2

    simplex = [[p, f(p)] for p in start]
    for _ in range(4):
        simplex.sort(key=lambda pair: pair[1])
        centre = sum(p for p, _ in simplex[:-1]) / 2
        trial = 2 * centre - simplex[-1][0]
        if f(trial) < simplex[-1][1]:
            simplex[-1] = [trial, f(trial)]
        else:
            simplex[-1][0] = (centre + simplex[-1][0]) / 2
            simplex[-1][1] = f(simplex[-1][0])
    return min(value for _, value in simplex)


TABLEAU = {"a": [[], [0.5], [-1, 2]], "b": [1 / 6, 2 / 3, 1 / 6], "c": (0, 0.5, 1)}


def runge_kutta(f, y, span, n=3, args=(), **kwargs):
    h = (span[1] - span[0]) / n
    for t in np.linspace(*span, n, endpoint=False):
        k = []
        for row, c in zip(TABLEAU["a"], TABLEAU["c"], strict=True):
            k.append(f(t + c * h, y + h * sum(w * each for w, each in zip(row, k, strict=True)), *args, **kwargs))
        y = y + h * np.dot(TABLEAU["b"], k)
    return y


def duffing(t, y, damping, forcing=0.0):
    drive = forcing(t) if callable(forcing) else forcing
    return np.asarray([y[1], drive - damping * y[1] - y[0] ** 3])


@case(normal(2), 0.3, 0.9, wrt=(0, 1, 2))
def butcher_tableau(y0, damping, end):
    y = runge_kutta(duffing, y0, (0, end), args=(damping,), forcing=lambda t: np.cos(end * t))
    return runge_kutta(duffing, y, (0, 1), args=[0.1], forcing=damping)[0]


def basis(i, k, t, knots):
    if k == 0:
        return 1.0 if knots[i] <= t < knots[i + 1] else 0.0
    value = 0
    for j, weight in ((i, t - knots[i]), (i + 1, knots[i + k + 1] - t)):
        if knots[j + k] != knots[j]:
            value += weight / (knots[j + k] - knots[j]) * basis(j, k - 1, t, knots)
    return value


@case(normal(4), 0.37, wrt=(0, 1))
def b_spline(control, t):
    return sum(c * basis(i, 2, t, [0, 0, 0, 0.5, 1, 1, 1]) for i, c in enumerate(control))


def reflect(u):
    u[0], u[-1] = u[1], u[-2]
    return u


@case(1 + uniform(8), 9.8, wrt=(0, 1))
def shallow_water(depth, g):
    state = np.zeros((2, depth.size))
    h, hu = state
    h[:] = depth
    for _ in range(3):
        flux = np.array([hu, hu**2 / h + g / 2 * h**2])
        state[:, 1:-1] = 0.5 * (state[:, 2:] + state[:, :-2]) - 0.02 * (flux[:, 2:] - flux[:, :-2])
        reflect(h)
        reflect(hu)[[0, -1]] *= -1
    return np.sum(hu**2 / h)


@case(normal(5), np.cumsum(uniform(5)), wrt=(0, 1))
def neville(ys, xs, at=1.3):
    p = list(ys)
    for k in range(1, len(xs)):
        p = [((at - xs[i + k]) * p[i] + (xs[i] - at) * p[i + 1]) / (xs[i] - xs[i + k]) for i in range(len(p) - 1)]
    (value,) = p
    return value


@case(1.3, 0.8, wrt=(0, 1))
def series_and_fractions(x, a):
    term, total, k = 1 / a, 0, 0
    while abs(term) >= 1e-16 * abs(total):
        total += term
        k += 1
        term *= x / (a + k)
    fraction = x
    for n in range(8, 0, -1):
        fraction = x + (n - a) / (1 + n / fraction)
    return total * x**a * math.e**-x + 1 / fraction


@case(normal(7, 2))
def convex_hull_area(points):
    def turn(o, a, b):
        return (a[0] - o[0]) * (b[1] - o[1]) - (a[1] - o[1]) * (b[0] - o[0])

    def half(ordered):
        chain = []
        for p in ordered:
            while len(chain) >= 2 and turn(chain[-2], chain[-1], p) <= 0:
                chain.pop()
            chain.append(p)
        return chain[:-1]

    ordered = sorted(map(tuple, points))
    x, y = np.array(half(ordered) + half(ordered[::-1])).T
    return 0.5 * abs(x @ np.roll(y, 1) - y @ np.roll(x, 1))


def build(points, depth=0):
    if len(points) <= 1:
        return {"mass": len(points), "centre": points.sum(axis=0), "children": []}
    order = points[:, depth % 2].argsort()
    halves = points[order[: len(order) // 2]], points[order[len(order) // 2 :]]
    return {"mass": len(points), "centre": points.mean(0), "children": [build(h, depth + 1) for h in halves]}


def potential(node, at):
    distance = np.linalg.norm(node["centre"] - at)
    if not node["children"] or distance > 2:
        return node["mass"] / distance
    return sum(potential(child, at) for child in node["children"])


@case(normal(5, 2), normal(2), wrt=(0, 1))
def tree_code(points, at):
    return potential(build(points), at)


@case(normal(5, 3), normal(3, 3), np.array([[0, 1], [1, 2], [2, 0], [3, 1], [4, 1]]), wrt=(0, 1))
def message_passing(features, weights, edges):
    source, target = edges.T
    degree = np.bincount(target, minlength=len(features)).clip(min=1)
    for _ in range(2):
        inbox = np.zeros(features.shape, features.dtype)
        np.add.at(inbox, (target, slice(None)), features[source] @ weights)
        features = np.tanh(features + inbox / degree[:, None])
    return features.max(0).sum()


@case(normal(4, 3), [0, 1, 0, 2, 0])
def alignment_loss(scores, labels):
    logp = scores - np.log(np.exp(scores).sum(1, keepdims=True))
    alpha = np.full((len(scores), len(labels)), -np.inf)
    alpha[0, :2] = logp[0, labels[:2]]
    for t in range(1, len(scores)):
        for s, label in enumerate(labels):
            total = alpha[t - 1, s]
            for back in (1, 2):
                if s >= back and (back == 1 or label != 0):
                    total = np.logaddexp(total, alpha[t - 1, s - back])
            alpha[t, s] = total + logp[t, label]
    return -np.logaddexp(*alpha[-1, -2:])


@case([0.02, 0.025, 0.03, 0.028], 100, wrt=(0,))
def bootstrap_curve(rates, face):
    discounts = {0: 1}
    for year, rate in enumerate(rates, start=1):
        discounts[year] = (1 - rate * sum(v for k, v in discounts.items() if k)) / (1 + rate)
    flows = [(year, 3 + face * (year == len(rates))) for year in range(1, len(rates) + 1)]
    return sum(year * amount * discounts[year] for year, amount in flows)


@case(normal(9))
def running_statistics(xs):
    n, mean, m2, peak, worst = 0, 0, 0, -math.inf, 0
    total = carry = 0.0
    for x in xs:
        n += 1
        delta = x - mean
        mean += delta / n
        m2 += delta * (x - mean)
        y = x - carry
        t = total + y
        carry, total = (t - total) - y, t
        peak = max(peak, total)
        worst = max(worst, peak - total)
    return (m2 / (n - 1)) ** 0.5 + worst


@case(normal(4, 4))
def gauss_jordan(a):
    n = len(a)
    rows = [[*row, *(float(i == j) for j in range(n))] for i, row in enumerate(a.tolist())]
    for k in range(n):
        _, p = max((abs(rows[i][k]), i) for i in range(k, n))
        rows[k], rows[p] = rows[p], rows[k]
        rows[k] = [v / rows[k][k] for v in rows[k]]
        for i, row in enumerate(rows):
            if i != k:
                row[:] = [v - row[k] * w for v, w in zip(row, rows[k], strict=True)]
    return sum(rows[i][n + i] for i in range(n))


@case(0.3, 0.5, wrt=(0, 1))
def monte_carlo_paths(vol, rate):
    np.random.seed(1)
    x = np.ones(5)
    for _ in range(3):
        x += rate * (1 - x) * 0.1 + vol * np.sqrt(np.abs(x)) * np.random.randn(*x.shape)
        x += np.random.normal(0, vol, size=5) + np.random.default_rng(2).uniform(-rate, rate)
    return x.mean()
