"""Short programs, each with a habit of Python or NumPy that could lead a transformation astray."""

import copy
import functools
import itertools

import numpy as np

from tests.source.science import case, normal, uniform

vector = functools.partial(case, uniform(6), 0.7, wrt=(0, 1))
matrix = functools.partial(case, normal(4, 4), uniform(4), wrt=(0, 1))


@vector()
def step_count_from_a_parameter(x, a):
    n = round(3.3 / a)
    t = np.arange(n)
    return np.sum(x[t] * a) + x[np.arange(1, n)].sum() + np.sum(np.arange(0, 2, a) ** 2) + x[int(a * 4)] * (a // 0.3)


@vector()
def integers_stay_integers(x, a):
    order = np.argsort(x)
    first, *_, last = order.tolist()
    i, j = divmod(order[1].item(), 2)
    return x[first] * x[last] + a * x[i + j] + x[np.round(x * 4).astype(int)].sum() + x[np.sum(x > 0.5) - 1]


@vector()
def rebinding_is_not_updating(x, a):
    y = z = x * a
    y = y + 1
    z += 1
    s = t = z[0]
    s += a
    kept = z[1:3]
    z = z * 2
    kept *= s
    return y @ z + s * t + kept.sum()


@vector()
def one_list_many_times(x, a):
    rows = [np.zeros(2)] * 3
    table = [[0.0] * 2] * 2
    for i, row in enumerate(rows):
        row += x[2 * i : 2 * i + 2] * a
        table[i % 2][i // 2] += row[0]
    return np.sum(np.array(rows) ** 2) + np.prod(table)


@vector()
def history_of_one_array(x, a):
    u, aliases, copies = x.copy(), [], []
    for _ in range(3):
        u *= np.cos(a * u)
        aliases.append(u)
        copies.append(u.copy())
    return np.sum(np.array(aliases) * np.stack(copies, axis=0))


@matrix()
def swapping_views(m, v):
    m = m * v
    m[0], m[1] = m[1], m[0]
    m[:, [2, 3]] = m[:, [3, 2]]
    m[2], m[3] = m[3].copy(), m[2].copy()
    m[[0, 1]][0] = 7.0
    m.T[1][::2] *= v[:2]
    return np.sum(np.sin(m) @ v)


@matrix()
def masks_and_where(m, v):
    m = np.where(m > 0, m, np.expm1(m))
    rows, cols = np.where(m > 0.5)
    m[rows, cols] -= v[cols]
    m[np.abs(m) < 0.1] = 0
    m[m.sum(1) > 0] *= v
    m[np.eye(4, dtype=bool)] += v
    (big,) = np.nonzero(v > 0.5)
    return np.sum(m[big][:, ::-1] ** 2) + np.sum((m > 0) * m) + np.count_nonzero(m) * v[0]


@vector()
def numbers_as_arrays(x, a):
    s = np.array(a)
    s += x[0]
    t = np.zeros(1)
    t[0] = s * s
    u = np.asarray(a * x[1]).reshape(1, 1)
    total = np.float64(0)
    total += (t * u).sum() + x[2:3].squeeze() + np.sum(a) + np.dot(a, x)[0] + np.max([a, x[0]]) + np.mean((a, x[1]))
    return total * s[()]


@vector()
def variable_that_changes_kind(x, a):
    best, total = None, 0
    for k in range(3):
        total = total + (x if k else a)
        total *= a
        if best is None or np.sum(total) > np.sum(best):
            best = total
    return np.sum(best * total)


@vector()
def growing_arrays(x, a):
    samples, rows = np.array([]), np.empty((0, 2))
    for value in x[x > 0.3]:
        samples = np.append(samples, a * value)
        rows = np.vstack([rows, [value, samples.sum()]])
    return np.sum(rows[:, 0] * rows[:, 1]) + np.delete(samples, np.argmax(samples)).mean()


@vector()
def list_surgery(x, a):
    items = list(x * a)
    items[1:3] = [items[0] ** 2]
    items.insert(0, items.pop())
    del items[-2:]
    items.extend(v * a for v in x[:2])
    items.sort(key=lambda v: -v)
    items.remove(min(items))
    return np.dot(items[::-1], range(len(items))) + items[items.index(max(items))]


@case({"layers": [{"w": normal(2, 2)}, {"w": normal(2, 2)}], "gain": 0.5}, normal(2), wrt=(0, 1))
def nested_parameters(params, x):
    mine = copy.deepcopy(params)
    for layer in mine["layers"]:
        layer["w"] *= mine["gain"]
        x = np.tanh(layer["w"] @ x + layer.get("b", 0))
    return x.sum() + params["layers"][0]["w"].sum()


@vector()
def loop_variables_live_on(x, a):
    for i, value in enumerate(x * a):  # noqa: B007
        if value > 0.5:
            break
    for _ in range(0):
        value = 0.0
    n = 3
    while (n := n - 1) and any(v < value for v in x):
        value = value * x[i] + a
    return value and value**2


@matrix()
def reductions_with_options(m, v):
    cube = m[:, :, None] * v
    parts = [
        cube.max(axis=(0, 2), keepdims=True).sum(),
        np.linalg.norm(cube, axis=(1, 2)).prod(),
        np.std(cube, axis=-1, ddof=1).min(),
        np.einsum("iij,j", cube, v, optimize=True),
        np.cumsum(m[::-1], axis=0, dtype=float)[1] @ v,
        np.trace(cube, axis1=1, axis2=2) @ np.amax(a=m, axis=0),
        np.sum([m, m**2], axis=0)[0, 1],
        np.mean([row @ v for row in m]),
    ]
    return sum(parts)


@matrix()
def keyword_spellings(m, v):
    a = np.reshape(m, shape=(2, 8)) + np.full(shape=8, fill_value=v[0])
    b = np.tile(v, reps=2) * np.repeat(v, repeats=2) + np.clip(a, a_min=-v[1], a_max=None)
    c = np.stack(arrays=[v, v], axis=-1).swapaxes(0, 1) + np.expand_dims(v, axis=0)
    d = np.zeros(shape=(2, 4), dtype=np.float64) + np.ones_like(c) * np.array(v, copy=True)
    return np.sum(b**2) + np.sum(np.power(c, d)) + np.roll(m, shift=1, axis=0)[0] @ np.triu(m, k=1)[1]


@matrix()
def fortran_order(m, v):
    f = np.asfortranarray(m * v)
    flat = f.ravel()
    f[0] = 0
    g = np.zeros((4, 4), order="F")
    g.T.reshape(-1)[:4] = v
    h = np.array(m, order="F")
    h.reshape(-1)[0] = 9.0
    return flat @ (f + g + h).flatten("F")


def fill(out, x, k):
    if k < len(x):
        out[k] = x[k] * (out[k - 1] if k else 1)
        fill(out, x, k + 1)


def accumulate_into(totals, key, value):
    totals[key] = totals.get(key, 0) + value


@vector()
def helpers_that_return_nothing(x, a):
    out, totals = np.ones(8), {}
    fill(out[1:-1], x + a, 0)
    for k, value in enumerate(out):
        accumulate_into(totals, k % 2, value)
    return totals[0] / totals[1]


@vector()
def checks_and_messages(x, a):
    x = np.atleast_1d(np.asarray(x, dtype=float))
    if x.ndim != 1 or not np.isscalar(a):
        raise TypeError("bad input: %s" % (x.shape,))  # noqa: UP031
    log = []
    for k in range(2):
        x = x / np.sqrt(np.finfo(float).eps + a * x.sum())
        log.append(f"{k}: {x[0]:.3f}")
    total: float = x @ x
    return total * len(log) + float("inf") ** -1


@vector()
def iterators(x, a):
    stream = (2 * v for v in x)
    total = next(stream) * a
    for value, weight in zip(stream, [1.0, a] * 3):  # noqa: B905
        total += value * weight
    for p, q in itertools.permutations(x[:3], 2):
        total += p * q**2
    return total + next(v for v in x if v > 0.4)


@vector()
def three_way_zip(x, a):
    triples = list(zip(x, x[1:], x[2:]))  # noqa: B905
    curvature = map(lambda p, q, r: (p - 2 * q + r) ** 2, x, x[1:], x[2:])
    named = dict(zip("abc", x))  # noqa: B905
    return sum(curvature) * triples[1][2] * a + named["b"] + sum(i * v for i, v in reversed(list(enumerate(x))))


@vector()
def powers_at_zero(x, a):
    t = np.linspace(0, 1, 5)
    basis = np.array([t**k for k in range(6)])
    gap = np.maximum(x - 0.6, 0)
    return np.sum((x @ basis) ** 2) + np.sum(t**a) + np.sum(gap**1.5) + np.sum((a * t) ** np.arange(5)) + pow(-a, 3)


@matrix()
def iterating_over_elements(m, v):
    out = np.empty_like(m)
    for (i, j), value in np.ndenumerate(m):
        out[i, j] = value * v[j]
    for row, scale in zip(out, v, strict=True):
        row[...] = row[::-1] * scale
    for value in v.flat:
        out[0] += value
    return np.sum(np.sin(out))


@vector()
def ranges_as_arrays(x, a):
    weights = np.array(range(6)) + np.asarray(range(6, 0, -1)) / np.sum(range(4))
    return np.sum(x * range(6)) + np.sum(x / range(1, 7)) + np.sum(a ** np.array(range(3))) + weights @ x**2


@vector()
def constants_that_change(x, a):
    weights, mask, total = np.ones(6), np.zeros(6, bool), 0.0
    for k in range(3):
        mask[k] = True
        total += a * np.sum(np.where(mask, weights * x**2, x))
        weights[k] = 3
        weights.sort()
    return total


@vector()
def conversions_that_may_not_copy(x, a):
    y = x * a
    np.asarray(y, dtype=float)[0] = a * a
    np.atleast_2d(y)[0, 2] *= a
    copies = [y.astype(float), y.flatten(), np.conj(y), np.roll(y, 0), y.flat[:]]
    for k, each in enumerate(copies):
        each[k] = 0
    return y @ sum(copies)
