"""Ordinary programs that cover the language. Each takes a vector of six numbers in (0.2, 1) and a number."""

import functools
import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np

WEIGHTS = np.linspace(0.5, 1.5, 6)
WORK = np.zeros(6)
State = namedtuple("State", "position speed")
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def chebyshev(n, x):
    if n < 2:
        return x if n else 1.0
    return 2 * x * chebyshev(n - 1, x) - chebyshev(n - 2, x)


@program
def recursion(x, a):
    return chebyshev(4, a) + np.sum(chebyshev(3, x))


@program
def recursive_closure(x, a):
    def f(t):
        return np.exp(-a * t * t) * x[0]

    def integrate(low, high, depth):
        middle = 0.5 * (low + high)
        if depth == 0:
            return (high - low) * f(middle)
        return integrate(low, middle, depth - 1) + integrate(middle, high, depth - 1)

    return integrate(x[1], 2.0, 3)


def merge_sort(values):
    if len(values) <= 1:
        return values
    left, right = merge_sort(values[: len(values) // 2]), merge_sort(values[len(values) // 2 :])
    merged = []
    while left and right:
        merged.append(left.pop(0) if left[0] < right[0] else right.pop(0))
    return merged + left + right


@program
def sorting(x, a):
    return sum(i * v**2 for i, v in enumerate(merge_sort([*x, a]), start=1)) + sorted(x, key=lambda v: -v)[1]


@program
def elimination(x, a):
    m = np.outer(x, WEIGHTS)[:4, :4] + a * np.eye(4)
    b = np.array([1.0, a, x[0], x[1] * 2])
    for k in range(4):
        p = k + np.argmax(np.abs(m[k:, k]))
        m[[k, p]] = m[[p, k]]
        b[k], b[p] = b[p], b[k]
        for i in range(k + 1, 4):
            f = m[i, k] / m[k, k]
            m[i, k:] -= f * m[k, k:]
            b[i] -= f * b[k]
    for i in reversed(range(4)):
        b[i] = (b[i] - m[i, i + 1 :].dot(b[i + 1 :])) / m[i, i]
    return b @ b


@program
def swapped_buffers(x, a):
    old, now, new = x.copy(), x * a, np.empty_like(x)
    for _ in range(4):
        new[1:-1] = 2 * now[1:-1] - old[1:-1] + a * np.diff(now, 2) * now[1:-1]
        new[0] = new[-1] = 0.0
        old, now, new = now, new, old
    return np.linalg.norm(now)


@program
def dicts_and_tuples(x, a):
    layers = {"first": (x[:3], a), "second": (x[3:], 2.0)}
    totals = {}
    for name, (w, b) in layers.items():
        totals[name] = totals.get(name, 0.0) + np.tanh(w * b).sum()
    totals["first"] *= a
    state = State(totals["first"], speed=max(totals.values()))
    first, *rest = x
    return state.position * state.speed + first * math.prod(rest) + len({**totals, "x": 1})


@program
def table_of_lists(x, a):
    cost = [[0.0] * 4 for _ in range(4)]
    for i in range(1, 4):
        for j in range(1, 4):
            cost[i][j] = (x[i] - a * x[j + 2]) ** 2 + min(
                cost[i - 1][j] + 0.3, cost[i][j - 1] + 0.1, cost[i - 1][j - 1]
            )
    return cost[-1][-1] + np.array(cost).std()


def search(x, limit):
    for i, value in enumerate(x):
        for other in x[:i]:
            if value * other > limit:
                return value * other, i
    else:
        return limit, -1


@program
def exits(x, a):
    total, n = 0, 0
    while True:
        n += 1
        if n % 2 == 0:
            continue
        total += search(x, 0.1 * n * a)[0] ** 2
        if n > 8 or not 0 <= total < 50:
            break
    return total


@program
def functions_as_values(x, a):
    count = 0.0

    def tally(v, scale=2.0):
        nonlocal count
        count += scale * v.sum()
        return v

    steps = [np.tanh, lambda v: v * a, tally]
    for _ in range(2):
        for step in steps:
            x = step(x)
    choose = np.sin if a > 0 else np.cos
    half = functools.partial(tally, scale=0.5)
    return choose(count) + half(x)[0] + functools.reduce(lambda p, q: p * q + 1, map(math.exp, x))


def normalise(v):
    v -= v.mean()
    v /= np.sqrt(v @ v)


@program
def views(x, a):
    grid = np.zeros((3, 4))
    flat, turned, diagonal = grid.reshape(-1), grid.T, np.diag(grid)
    flat[::2] = x
    turned[1] += a * x[:3]
    for row in grid:
        normalise(row)
    left, right = np.split(grid, 2, axis=1)
    left *= right
    copy = turned.ravel()
    copy[0] = 5.0
    return np.sum(flat * copy) + np.sin(diagonal).sum()


@program
def masks_and_repeats(x, a):
    y = x * a
    y[y > 0.4] **= 2
    y[[0, 0, 1]] = x[3:] * y[2]
    y[[2, 2]] += x[:2]
    index = np.array([0, 1])
    total = 0.0
    for _ in range(3):
        total += np.prod(y[index])
        index += 1
    return total + x[[0, 0, 1]] @ y[:3]


@program
def changes_its_argument(x, a):
    x *= a
    x[1:] += x[:-1] ** 2
    WORK[:] = x
    np.multiply(WORK, WEIGHTS, out=WORK)
    return WORK @ x


@program
def conjugate_gradients(x, a):
    matrix = np.diag(2 + x) + a * np.ones((6, 6))
    solution, residual = np.zeros(6), WEIGHTS.copy()
    direction = residual.copy()
    for _ in range(3):
        product = np.dot(matrix, direction)
        step = np.dot(residual, residual) / direction.dot(product)
        solution += step * direction
        previous = residual @ residual
        residual -= step * product
        direction = residual + residual @ residual / previous * direction
    return float(solution.sum())


@program
def lists_of_arrays(x, a):
    forces = [np.zeros(2) for _ in range(3)]
    points = x.reshape(3, 2)
    history = [x[:2]]
    for i in range(3):
        for j in range(i):
            gap = points[i] - points[j]
            forces[i] += a * gap / np.linalg.norm(gap) ** 3
            forces[j] -= gap
        history.append(history[-1] * forces[i][0])
    xs, ys = zip(*history)  # noqa: B905
    return np.vstack(forces).var() + np.dot(xs, ys)


@program
def random_numbers(x, a):
    rng = np.random.default_rng(0)
    order = np.arange(6)
    total = np.zeros(6)
    for _ in range(3):
        rng.shuffle(order)
        rng.random()
        total = total + x[order] * rng.normal(size=6) * a
    return np.sum(total**2)


@dataclass
class Spring:
    stiffness: float

    def energy(self, stretch, *others, power=2, **unused):
        return self.stiffness * (stretch**power + sum(others))


SPRING = Spring(3.0)


@program
def objects_and_keywords(x, a):
    if (gap := x[1] - a) is None:
        raise ValueError(f"no gap in {x!r}")
    assert len(x) == 6
    return SPRING.energy(gap, *(a, x[2]), power=4, colour="red") + math.hypot(*(a, x[0])) + math.log(a, 3) + a % 0.3
