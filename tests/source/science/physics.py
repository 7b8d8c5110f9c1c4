"""Mechanics, fields, optics, chemistry and control."""

import itertools
import math
from collections import deque

import numpy as np
from numpy import exp, pi, sqrt
from numpy.linalg import inv, norm

from tests.source.science import case, definite, normal, uniform


@case(normal(2), uniform(2), wrt=(0, 1))
def double_pendulum(angles, lengths, g=9.81, dt=0.01):
    state = np.concatenate([angles, np.zeros(2)])
    l1, l2 = lengths

    def deriv(s):
        th1, th2, w1, w2 = s
        delta = th1 - th2
        M = np.array([[2 * l1, l2 * np.cos(delta)], [l1 * np.cos(delta), l2]])
        rhs = [-l2 * w2**2 * np.sin(delta) - 2 * g * np.sin(th1), l1 * w1**2 * np.sin(delta) - g * np.sin(th2)]
        return np.array([w1, w2, *np.linalg.solve(M, rhs)])

    for _ in range(5):
        state += dt * deriv(state + dt / 2 * deriv(state))
    return -(l1 * np.cos(state[0]) + l2 * np.cos(state[1]))


@case(12.0, 0.7, 0.02, wrt=(0, 1, 2))
def bouncing_ball(speed, angle, drag):
    pos, vel = np.array([0.0, 1.0]), speed * np.array([math.cos(angle), math.sin(angle)])
    bounces = 0
    while bounces < 2:
        previous = pos.copy()
        vel -= 0.05 * (drag * norm(vel) * vel + (0, 9.81))
        pos += 0.05 * vel
        if pos[1] < 0:
            share = previous[1] / (previous[1] - pos[1])
            pos[:] = previous + share * (pos - previous)
            vel[1] *= -0.8
            bounces += 1
    return pos[0]


def rotation(axis, angle):
    c, s = np.cos(angle), np.sin(angle)
    R = np.identity(4)
    i, j = [k for k in range(3) if k != axis]
    R[i, i] = R[j, j] = c
    R[i, j], R[j, i] = -s, s
    return R


@case(normal(4), uniform(4), wrt=(0, 1))
def robot_arm(joints, links):
    T = np.eye(4)
    for n, (q, length) in enumerate(zip(joints, links, strict=True)):
        step = rotation(n % 3, q)
        step[:3, 3] = [length, 0, 0.1 * length]
        T = T.dot(step)
    return norm(T[:3, -1] - [1, 0.5, 0.2]) ** 2


def hamilton(p, q):
    (w1, *v1), (w2, *v2) = p, q
    return np.hstack((w1 * w2 - np.dot(v1, v2), w1 * np.array(v2) + w2 * np.array(v1) + np.cross(v1, v2)))


@case(normal(5, 3))
def attitude(rates):
    q = np.array([1, 0, 0, 0])
    for w in rates:
        q = q + 0.05 * hamilton(q, np.insert(w, 0, 0))
        q /= norm(q)
    return 2 * np.arccos(np.clip(q[0], -1, 1))


@case(normal(9), normal(4, 3), normal(4, 2), wrt=(0, 1))
def reprojection(camera, points, seen):
    w, t, (f, k1, k2) = camera[:3], camera[3:6], camera[6:]
    theta = norm(w)
    axis = w / theta
    moved = np.cos(theta) * points + np.sin(theta) * np.cross(axis, points)
    moved += (1 - np.cos(theta)) * np.outer(points @ axis, axis)
    moved += t + np.array([0, 0, 9])
    xy = -moved[:, :2] / moved[:, [2]]
    r2 = (xy * xy).sum(1)[..., None]
    return np.square(f * (1 + k1 * r2 + k2 * r2**2) * xy - seen).sum()


@case(1 + uniform(8))
def yee_grid(permittivity):
    fields = {"E": np.zeros(8), "H": np.zeros(7)}
    probe = []
    for t in range(12):
        E, H = fields["E"], fields["H"]
        H += 0.5 * (E[1:] - E[:-1])
        fields["E"][1:-1] += 0.5 * np.diff(H) / permittivity[1:-1]
        E[2] += exp(-(((t - 3) / 2) ** 2))
        E[[0, -1]] = E[[1, -2]]
        probe.append(E[5])
    return np.sum(np.square(probe))


@case(uniform(3, 4, 4), 0.8, wrt=(0, 1))
def lattice_boltzmann(f, tau):
    f = f.copy()
    speeds, weights = [-1, 0, 1], np.array([1, 4, 1]) / 6
    for _ in range(3):
        rho = f.sum(axis=0)
        u = np.tensordot(speeds, f, axes=1) / rho
        for k, (c, w) in enumerate(zip(speeds, weights, strict=True)):
            f[k] += (w * rho * (1 + 3 * c * u) - f[k]) / tau
            f[k] = np.roll(f[k], c, axis=1)
        f[:, 0, :] = f[::-1, 0, :]
    return (u**2).mean()


@case(normal(4, 3), 1.2, wrt=(0, 1))
def molecule(x, rest):
    energy = 0
    for i, j in itertools.combinations(range(len(x)), 2):
        r = sqrt(sum((x[i] - x[j]) ** 2))
        energy += (1 - exp(rest - r)) ** 2 if j == i + 1 else 0.1 / r
    b1, b2, b3 = np.diff(x, axis=0)
    n1, n2 = np.cross(b1, b2), np.cross(b2, b3)
    return energy + np.cos(3 * np.arctan2(np.cross(n1, n2) @ b2 / norm(b2), n1 @ n2))


REACTIONS = [({"A": 2}, {"B": 1}), ({"A": 1, "B": 1}, {"C": 1}), ({"C": 1}, {"A": 1, "B": 1})]


@case(uniform(3), 300.0, wrt=(0, 1))
def kinetics(prefactors, temperature):
    amounts = dict(A=1.0, B=0.1, C=0.0)  # noqa: C408
    for _ in range(4):
        change = dict.fromkeys(amounts, 0.0)
        for k, (used, made) in zip(prefactors, REACTIONS, strict=True):
            rate = k * exp(-100 / temperature) * np.prod([amounts[s] ** n for s, n in used.items()])
            for s, n in used.items():
                change[s] -= n * rate
            for s in made:
                change[s] += made[s] * rate
        amounts = {s: c + 0.1 * change[s] for s, c in amounts.items()}
    return amounts["C"]


@case(uniform(3))
def pid_with_delay(gains):
    kp, ki, kd = gains.tolist()
    pending = deque([0.0] * 3)
    y = integral = cost = 0.0
    last = None
    for _ in range(12):
        error = 1 - y
        integral += 0.1 * error
        u = kp * error + ki * integral + (kd * (error - last) if last is not None else 0)
        pending.append(max(-1.0, min(1.0, u)))
        y += 0.3 * (pending.popleft() - y)
        last = error
        cost += error**2
    return cost


@case(0.4 * normal(3, 3), normal(3, 1), wrt=(0, 1))
def riccati(A, B):
    P = Q = np.eye(3)
    for _ in range(200):
        K = inv(1 + B.T @ P @ B) @ B.T @ P @ A
        P, old = Q + A.T @ P @ (A - B @ K), P
        if np.allclose(P, old, rtol=1e-13, atol=1e-13):
            break
    return P.trace() + (B.T @ P @ B).item()


@case(uniform(4), 1 + uniform(4), wrt=(0, 1))
def thin_films(thickness, index):
    layers = [
        np.array([[np.cos(p), np.sin(p) / n], [-n * np.sin(p), np.cos(p)]])
        for p, n in zip(2 * pi * index * thickness, index, strict=True)
    ]
    (a, b), (c, d) = np.linalg.multi_dot(layers)
    return 4 / ((a + d) ** 2 + (b - c) ** 2)


@case(1.4, 0.3, wrt=(0, 1))
def bisection_then_secant(a, b):
    f = lambda v: v**3 - a * v - b  # noqa: E731
    lo, hi = 1, 3
    for _ in range(4):
        mid = (lo + hi) / 2
        lo, hi = (mid, hi) if f(mid) * f(lo) > 0 else (lo, mid)
    xs = [lo, hi]
    while abs(f(xs[-1])) > 1e-13 and len(xs) < 30:
        x0, x1 = xs[-2:]
        xs.append(x1 - f(x1) * (x1 - x0) / (f(x1) - f(x0)))
    return xs.pop()


@case(normal(4, 2) + np.array([[0, 0], [4, 0], [4, 4], [0, 4]]), 0.3, wrt=(0, 1))
def truss(nodes, area):
    bars = ((0, 1), (1, 2), (2, 3), (3, 0), (0, 2))
    K = np.zeros((8, 8))
    for a, b in bars:
        d = nodes[b] - nodes[a]
        k = area * np.outer(d, d) / np.hypot(*d) ** 3
        for p, q, sign in ((a, a, 1), (b, b, 1), (a, b, -1), (b, a, -1)):
            K[2 * p : 2 * p + 2, 2 * q : 2 * q + 2] += sign * k
    free = np.ones(8, dtype=bool)
    free[:4] = False
    return np.linalg.solve(K[free, :][:, free], np.ones(free.sum())).sum()


@case(0.5, 0.2, wrt=(0, 1))
def metropolis(width, centre):
    rng = np.random.RandomState(3)
    x, samples = centre, np.empty(20)
    for i in range(samples.size):
        trial = x + width * rng.randn()
        if rng.rand() < min(1, np.exp(x**2 - trial**2)):
            x = trial
        samples[i] = x
    return samples[5:].var()


@case(definite(3), normal(3, 3), wrt=(0, 1))
def self_consistent_field(overlap, core):
    s, U = np.linalg.eigh(0.5 * (overlap + overlap.T))
    X = U @ np.diag(s**-0.5) @ U.T
    D = np.zeros_like(core)
    for _ in range(3):
        F = core + core.T + 0.3 * np.diag(D.diagonal())
        C = X @ np.linalg.eigh(X.T @ F @ X)[1][:, :1]
        D = 2 * C @ C.T
    return np.einsum("ij,ji", D, F)


@case(normal(4, 4), 0.1, wrt=(0, 1))
def stencil_with_slices(u, nu):
    inner = (slice(1, -1),) * 2
    u = np.pad(u, 1)
    for _ in range(2):
        total = np.zeros_like(u[inner])
        for axis in range(u.ndim):
            for part in (slice(2, None), slice(None, -2)):
                where = list(inner)
                where[axis] = part
                total += u[tuple(where)]
        u[inner] += nu * (total - 4 * u[inner])
    x, y = np.mgrid[0:1:6j, 0:1:6j]
    return np.sum(u**2 * x * y)


@case(0.3, 70.0, uniform(3), wrt=(0, 1, 2))
def distance_modulus(matter, hubble, redshifts):
    def distance(z):
        nodes, weights = np.polynomial.legendre.leggauss(5)
        zs = 0.5 * z * (nodes + 1)
        return 0.5 * z * weights @ (matter * (1 + zs) ** 3 + 1 - matter) ** -0.5

    return np.sum(5 * np.log10(3e5 / hubble * (1 + redshifts) * np.vectorize(distance)(redshifts)))


@case(normal(6), 0.4, wrt=(0, 1))
def plasticity(strains, limit):
    state = {"plastic": 0.0, "history": []}

    def stress(strain, *, modulus=2.0):
        trial = modulus * (strain - state["plastic"])
        if (excess := abs(trial) - limit) <= 0:
            return trial
        state["plastic"] += np.sign(trial) * excess / modulus
        state["history"].append(excess)
        return math.copysign(limit, trial)

    return np.trapezoid([stress(e) for e in strains], strains) + sum(state["history"])


@case(normal(3, 3))
def neo_hookean(gradient):
    F = np.eye(3) + 0.1 * gradient
    J = np.linalg.det(F)
    C = F.T @ F
    C.flat[::4] -= 1
    return 0.5 * np.trace(C) - np.log(J) + np.log(J) ** 2 + np.linalg.eigvalsh(C)[-1] + sum(c * c for c in F.flat)


@case(uniform(5), 0.6, wrt=(0, 1))
def piecewise_potential(x, edge):
    v = np.piecewise(x, [x < edge, x >= edge], [lambda t: t**2, lambda t: edge * t])
    counts, _ = np.histogram(x, bins=3, range=(0, 1), weights=v)
    return counts @ counts + np.extract(x > 0.5, x).sum() + np.ediff1d(v).max()
