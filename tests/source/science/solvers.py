"""Differential equations and in-place linear algebra."""

import math

import numpy as np

from tests.source.science import case, definite, normal, uniform


def accelerations(pos, mass, soft=0.1):
    acc = np.zeros_like(pos)
    for i in range(len(pos)):
        for j in range(i + 1, len(pos)):
            r = pos[j] - pos[i]
            inv3 = (r.dot(r) + soft**2) ** -1.5
            acc[i] += mass[j] * inv3 * r
            acc[j] -= mass[i] * inv3 * r
    return acc


@case(normal(4, 3), normal(4, 3), uniform(4), wrt=(0, 1, 2))
def leapfrog(pos, vel, mass, dt=0.01, steps=5):
    pos, vel = pos.copy(), vel.copy()
    for _ in range(steps):
        vel += 0.5 * dt * accelerations(pos, mass)
        pos += dt * vel
        vel += 0.5 * dt * accelerations(pos, mass)
    return 0.5 * np.sum(mass[:, np.newaxis] * vel**2) + np.abs(pos).max()


def rk4(f, y, t, h, *args):
    k1 = f(t, y, *args)
    k2 = f(t + h / 2, y + h / 2 * k1, *args)
    k3 = f(t + h / 2, y + h / 2 * k2, *args)
    k4 = f(t + h, y + h * k3, *args)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def sir(t, y, beta, gamma):
    s, i, _ = y
    return np.array([-beta * s * i, beta * s * i - gamma * i, gamma * i])


@case({"beta": 0.9, "gamma": 0.3, "start": np.array([0.9, 0.1, 0.0])}, uniform(8))
def epidemic(params, cases):
    path = np.empty((len(cases) + 1, 3))
    path[0] = params["start"]
    for n in range(len(cases)):
        path[n + 1] = rk4(sir, path[n], 0.5 * n, 0.5, params["beta"], params["gamma"])
    return ((path[1:, 1] - cases) ** 2).mean()


@case(np.array([1.0, 0.2]), 1.5, wrt=(0, 1))
def adaptive_steps(y0, mu):
    def rates(y):
        dy = np.empty(2)
        dy[0] = y[1]
        dy[1] = mu * (1 - y[0] ** 2) * y[1] - y[0]
        return dy

    t, h, y = 0.0, 0.3, np.array(y0, dtype=float)
    while t < 1.0 - 1e-12:
        h = min(h, 1.0 - t)
        k1 = rates(y)
        k2 = rates(y + h * k1)
        error = h * np.linalg.norm(k2 - k1) / 2
        if error < 1e-2:
            y += h * (k1 + k2) / 2
            t += h
        h *= min(2.0, max(0.2, 0.9 * math.sqrt(1e-2 / error)))
    return y[0] * y[1]


@case(normal(5, 5), 1.4, wrt=(0, 1))
def over_relaxation(charge, omega):
    n, m = charge.shape
    phi = np.zeros((n, m))
    phi[0, :] = 1.0
    for _ in range(3):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                new = 0.25 * (phi[i + 1, j] + phi[i - 1, j] + phi[i][j + 1] + phi[i][j - 1] + charge[i, j])
                phi[i, j] += omega * (new - phi[i, j])
    gy, gx = np.gradient(phi)
    return np.sum(np.hypot(gx, gy + 3))


def laplacian(z):
    return sum(np.roll(z, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * z


@case(uniform(4, 4), uniform(4, 4), (0.04, 0.06), wrt=(0, 1, 2))
def gray_scott(u, v, rates):
    feed, kill = rates
    for _ in range(4):
        uvv = u * v * v
        u, v = u + 0.16 * laplacian(u) - uvv + feed * (1 - u), v + 0.08 * laplacian(v) + uvv - (feed + kill) * v
    return np.var(u) + v.std()


def minmod(a, b):
    return np.where(a * b > 0, np.sign(a) * np.minimum(np.abs(a), np.abs(b)), 0.0)


@case(normal(12))
def burgers(u0):
    u = np.array(u0)
    for _ in range(3):
        dt = 0.3 / np.max(np.abs(u))
        padded = np.pad(u, 2, mode="wrap")
        jumps = np.diff(padded)
        slopes = minmod(jumps[:-1], jumps[1:])
        left, right = (padded[1:-1] + 0.5 * slopes)[:-1], (padded[1:-1] - 0.5 * slopes)[1:]
        flux = 0.25 * (left**2 + right**2) - 0.5 * np.maximum(abs(left), abs(right)) * (right - left)
        u -= dt * np.diff(flux)
    return np.sum(u**2)


def smooth(u, f, h):
    u[1:-1:2] = 0.5 * (u[:-2:2] + u[2::2] + h * h * f[1:-1:2])
    u[2:-1:2] = 0.5 * (u[1:-2:2] + u[3::2] + h * h * f[2:-1:2])


def v_cycle(u, f, h):
    smooth(u, f, h)
    if u.size > 3:
        r = np.zeros_like(u)
        r[1:-1] = f[1:-1] + (u[:-2] - 2 * u[1:-1] + u[2:]) / h**2
        e = v_cycle(np.zeros(len(r[::2])), r[::2], 2 * h)
        u[::2] += e
        u[1::2] += 0.5 * (e[:-1] + e[1:])
        smooth(u, f, h)
    return u


@case(normal(17))
def multigrid(f):
    u = np.zeros_like(f)
    for _ in range(2):
        v_cycle(u, f, 1 / 16)
    return np.trapezoid(u**2, dx=1 / 16) * 1e3


@case(uniform(5), np.cumsum(uniform(6)), wrt=(0, 1))
def finite_elements(stiffness, nodes):
    n = len(nodes)
    K, load = np.zeros((n, n)), np.zeros(n)
    for e, k in enumerate(stiffness):
        dofs = [e, e + 1]
        h = nodes[e + 1] - nodes[e]
        K[np.ix_(dofs, dofs)] += k / h * np.array([[1, -1], [-1, 1]])
        load[dofs] += h / 2
    free = np.setdiff1d(np.arange(n), [0])
    u = np.zeros(n)
    u[free] = np.linalg.solve(K[free][:, free], load[free])
    return load @ u


def lu_in_place(a):
    n = a.shape[0]
    order, sign = list(range(n)), 1
    for k in range(n - 1):
        p = max(range(k, n), key=lambda i: abs(a[i, k]))
        if p != k:
            a[[k, p], :] = a[[p, k], :]
            order[k], order[p] = order[p], order[k]
            sign = -sign
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order, sign


@case(normal(4, 4), normal(4), wrt=(0, 1))
def lu_solve(a, b):
    lu = a.astype(float)
    order, sign = lu_in_place(lu)
    y = b[order]
    for i in range(len(b)):
        y[i] -= lu[i, :i] @ y[:i]
    return sign * np.prod(np.diag(lu)) + np.sum(np.sin(y))


@case(definite(4))
def cholesky_by_hand(a):
    n = len(a)
    low = [[0.0] * n for _ in range(n)]
    for i in range(n):
        for j in range(i + 1):
            s = sum(low[i][k] * low[j][k] for k in range(j))
            low[i][j] = math.sqrt(a[i][i] - s) if i == j else (a[i][j] - s) / low[j][j]
    return 2 * sum(math.log(low[i][i]) for i in range(n))


@case(normal(5, 3))
def householder(a):
    r = np.copy(a)
    q = np.eye(len(a))
    for k in range(a.shape[1]):
        v = r[k:, k].copy()
        v[0] += np.copysign(np.linalg.norm(v), v[0])
        v /= np.linalg.norm(v)
        block = r[k:, k:]
        block -= 2 * np.outer(v, v @ block)
        q[:, k:] -= 2 * (q[:, k:] @ v)[:, None] * v
    return np.trace(r) + np.sum(q[:, :3] ** 3)


@case(normal(5, 3))
def gram_schmidt(a):
    columns = list(a.T.copy())
    for i, q in enumerate(columns):
        q /= np.sqrt(q @ q)
        for later in columns[i + 1 :]:
            later -= (q @ later) * q
    return np.sum(np.column_stack(columns) * a)


def rotate(a, p, q):
    theta = 0.5 * math.atan2(2 * a[p, q], a[q, q] - a[p, p])
    c, s = math.cos(theta), math.sin(theta)
    for m in (a, a.T):
        m[p], m[q] = c * m[p] - s * m[q], s * m[p] + c * m[q]


@case(definite(4))
def jacobi_rotations(a):
    a = (a + a.T) / 2
    for _ in range(4):
        off = np.abs(np.triu(a, 1))
        p, q = np.unravel_index(off.argmax(), off.shape)
        rotate(a, p, q)
    return np.sort(a.diagonal()) @ np.arange(1, 5)


@case(definite(4))
def power_iteration(a, tol=1e-14):
    v, value = np.ones(a.shape[0]), None
    for _ in range(500):
        w = a.dot(v)
        previous, value = value, np.linalg.norm(w)
        v = w / value
        if previous is not None and abs(value - previous) < tol:
            break
    else:
        raise RuntimeError("no convergence")
    return value


@case(normal(3, 3), 0.7, wrt=(0, 1))
def matrix_exponential(a, t):
    squarings = max(0, int(np.ceil(np.log2(np.linalg.norm(a * t, np.inf)))) + 1)
    scaled = a * t / 2**squarings
    term = total = np.identity(3)
    for k in range(1, 8):
        term = term @ scaled / k
        total = total + term
    for _ in range(squarings):
        total @= total
    return np.linalg.norm(total, "fro")


@case(np.array([0.3, 0.5]), normal(6, 1), wrt=(0, 1))
def kalman_filter(noise, readings):
    F, H = np.array([[1.0, 0.1], [0.0, 1.0]]), np.array([[1.0, 0.0]])
    Q, R = noise[0] ** 2 * np.eye(2), np.diag(noise[1:] ** 2)
    x, P, loglik = np.zeros(2), np.eye(2), 0
    for z in readings:
        x, P = F @ x, F @ P @ F.T + Q
        S = H @ P @ H.T + R
        gain, surprise = P @ H.T @ np.linalg.inv(S), z - H @ x
        x += gain @ surprise
        P -= gain @ H @ P
        _, logdet = np.linalg.slogdet(2 * np.pi * S)
        loglik -= 0.5 * (logdet + surprise @ np.linalg.solve(S, surprise))
    return loglik


@case(uniform(6), 1.3, wrt=(0, 1))
def schroedinger(potential, mass):
    n = potential.size
    h = np.diag(np.full(n - 1, -0.5 / mass), 1)
    h += h.T
    h[np.diag_indices(n)] = 1 / mass + potential
    energies, states = np.linalg.eigh(h)
    return energies[1] - energies[0] + np.sum(states[:, 0] ** 2 * np.linspace(-1, 1, n))


@case(normal(8), 0.1, wrt=(0, 1))
def buffers_with_out(u0, nu):
    u, work = u0.copy(), np.empty(len(u0) - 2)
    for _ in range(3):
        np.add(u[2:], u[:-2], out=work)
        np.subtract(work, 2 * u[1:-1], work)
        work *= nu
        np.tanh(work, out=work)
        u[1:-1] += work
        np.clip(u, -0.9, 0.9, out=u)
    np.cumsum(u, out=u)
    return np.dot(u, u)
