"""Short programs that pass functions around, or keep their values in containers."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.source.science import case, normal, uniform

vector = functools.partial(case, uniform(6), 0.7, wrt=(0, 1))
matrix = functools.partial(case, normal(4, 4), uniform(4), wrt=(0, 1))


@vector()
def late_binding(x, a):
    terms = []
    for k in range(3):
        terms.append(lambda t: t ** (k + 1) * x[k])  # noqa: B023
    bound = [lambda t, w=w: np.sin(w * t) for w in x]
    return sum(f(a) for f in terms) + sum(f(a) for f in bound)


def timed(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@timed
def soft(v, sharpness=2.0):
    return np.log1p(np.exp(sharpness * v)) / sharpness


@functools.cache
def binomial(n, k):
    return 1 if k in (0, n) else binomial(n - 1, k - 1) + binomial(n - 1, k)


@vector()
def decorated_helpers(x, a):
    return sum(binomial(5, k) * soft(c, sharpness=a) for k, c in enumerate(x))


def integrate(rates, y, *params):
    for _ in range(3):
        y = y + 0.1 * rates(y, *params)
    return y


def logistic(y, r, capacity):
    return r * y * (1 - y / capacity)


@vector()
def parameters_spread_from_an_array(x, a):
    return integrate(logistic, a, *x[:2]) + math.hypot(*x) + max(*x, a) + math.atan2(*x[4:])


@dataclass(frozen=True)
class Settings:
    steps: int = 3
    dt: float = 0.1

    @property
    def end(self):
        return self.steps * self.dt


class Phase(NamedTuple):
    q: np.ndarray
    p: np.ndarray


@vector()
def settings_and_records(x, a):
    settings, state = Settings(dt=0.2), Phase(x[:3], a * x[3:])
    for _ in range(settings.steps):
        state = Phase(state.q, state.p - settings.dt * np.sin(state.q))
        state = Phase(q=state.q + settings.dt * state.p, p=state.p)
    return (state.q @ state.p) * settings.end


@vector()
def sums_by_key(x, a):
    totals, members = defaultdict(float), defaultdict(list)
    for i, value in enumerate(x):
        totals["odd" if i % 2 else "even"] += a * value
        members[i % 3].append(value)
    return totals["odd"] * totals["even"] + totals["none"] + sum(math.prod(v) for v in members.values())


@vector()
def sparse_dictionary(x, a):
    entries = {(i, j): x[i] * x[j] for i, j in itertools.product(range(3), repeat=2) if abs(i - j) <= 1}
    entries[0, 0] += a
    del entries[2, 2]
    out, seen = np.zeros(3), set()
    for (i, j), value in sorted(entries.items()):
        if (j, i) not in seen:
            seen.add((i, j))
            out[i] += value * x[j]
    return out @ out


@vector()
def explicit_stack(x, a):
    stack, area = [(0.0, a, 0)], 0.0
    while stack:
        lo, hi, depth = stack.pop()
        if depth < 2:
            mid = lo + x[depth] * (hi - lo)
            stack += [(lo, mid, depth + 1), (mid, hi, depth + 1)]
            continue
        area += (hi - lo) * np.exp(lo)
    return area


def evaluate(tree, values):
    if isinstance(tree, str):
        return values[tree]
    if isinstance(tree, (int, float)):
        return tree
    name, *branches = tree
    operands = [evaluate(branch, values) for branch in branches]
    return {"+": sum, "*": math.prod}[name](operands)


@vector()
def expression_tree(x, a):
    return evaluate(("+", ("*", "u", "v", 2), ("*", "u", "u"), 1.5), {"u": x[0], "v": a})


def is_even(n, v):
    return v if n == 0 else np.sin(is_odd(n - 1, v))


def is_odd(n, v):
    return -v if n == 0 else v * is_even(n - 1, v)


def power_by_squaring(m, n):
    if n == 0:
        return np.eye(len(m))
    half = power_by_squaring(m @ m, n // 2)
    return half @ m if n & 1 else half


@matrix()
def mutual_recursion(m, v):
    return v @ power_by_squaring(m / 3, 5) @ is_even(4, v)


def make_counter(start):
    total = start

    def add(v):
        nonlocal total
        total = total * 0.5 + v
        return total

    return add


def compose(*functions):
    return functools.reduce(lambda f, g: lambda v: g(f(v)), functions)


@vector()
def closures_with_state(x, a):
    first, second = make_counter(a), make_counter(1.0)
    return sum(first(v) * second(v * v) for v in x)


@vector(refused="made in a loop")
def composed_functions(x, a):
    return compose(np.sin, lambda v: v * a, np.sum)(x)


def derivative_of(f, h=1e-2):
    return lambda v: (f(v + h) - f(v - h)) / (2 * h)


@vector()
def functions_of_functions(x, a):
    def potential(v):
        return np.polyval(x, v)

    force = derivative_of(potential)
    return force(a) / derivative_of(force)(a)


@vector()
def values_replaced_during_a_loop(x, a):
    table = {"first": x[0], "second": a}
    for _, value in table.items():
        table["second"] = table["second"] * value
    return table["second"] * table[max(table, key=table.get)]


@vector()
def searches_that_stop_early(x, a):
    pair = [x[0], a]
    assert any(pair[i] > 0 for i in range(5)) and not all(pair[i] < 0 for i in range(5))
    power = next(a**k for k in itertools.count() if a**k < 0.3)
    return power * max((v for v in x if v > 2), default=a) * x[bisect.bisect(sorted(x), a) - 1]


@vector(refused="yet to read")
def generator_over_a_changing_array(x, a):
    y = x * a
    for i, step in enumerate(y[k] * a for k in range(5)):
        y[i + 1] += step
    return y @ y


@vector(refused="a variable changes")
def generator_over_a_changing_variable(x, a):
    for term in (a * v for v in x):
        a += term
    return a


@vector(refused="read a second time")
def generator_that_is_resumed(x, a):
    terms = (a * v for v in x)
    for first in terms:
        if first > 0:
            break
    return first * sum(terms)
