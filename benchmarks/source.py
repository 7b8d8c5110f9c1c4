"""What a generated gradient costs over its function, beside autograd and PyTorch; compiling; and the tape's size.

A program takes its array library as `xp`, so that all three differentiate the same code. autograd cannot update an
array in place, so the peers get the heat equation rewritten without updates.
"""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import autograd
import autograd.numpy
import numpy as np
import torch

from benchmarks.harness import Row, race, show
from gradsight import source


def rosenbrock(x, xp):
    total = 0.0
    for i in range(len(x) - 1):
        total += 100.0 * (x[i + 1] - x[i] ** 2) ** 2 + (1.0 - x[i]) ** 2
    return total


def growth(prey, hunters, a, b, c, e):
    return (a - b * hunters) * prey, (e * prey - c) * hunters


def predator_prey(theta, counts, xp, h=0.02):
    a, b, c, e = theta
    u, v, misfit = 1.0, 0.5, 0.0
    for count in counts:
        u1, v1 = growth(u, v, a, b, c, e)
        u2, v2 = growth(u + h / 2 * u1, v + h / 2 * v1, a, b, c, e)
        u3, v3 = growth(u + h / 2 * u2, v + h / 2 * v2, a, b, c, e)
        u4, v4 = growth(u + h * u3, v + h * v3, a, b, c, e)
        u = u + h / 6 * (u1 + 2 * u2 + 2 * u3 + u4)
        v = v + h / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
        misfit = misfit + (u - count) ** 2
    return misfit


def heat(start, kappa, xp):
    u = start.copy()
    for _ in range(200):
        u[1:-1] += kappa * (u[2:] - 2.0 * u[1:-1] + u[:-2])
        u[0] = u[1]
    return xp.sum(u**2)


def heat_without_updates(u, kappa, xp):
    for _ in range(200):
        inner = u[1:-1] + kappa * (u[2:] - 2.0 * u[1:-1] + u[:-2])
        u = xp.concatenate([inner[:1], inner, u[-1:]])
    return xp.sum(u**2)


def recurrent(w, u, bias, inputs, targets, xp):
    state, states = targets[0], []
    for x in inputs:
        state = xp.tanh(w @ state + u @ x + bias)
        states.append(state)
    return xp.mean((xp.stack(states) - targets) ** 2)


def perceptron(w1, b1, w2, b2, x, one_hot, xp):
    logits = xp.tanh(x @ w1 + b1) @ w2 + b2
    logits = logits - xp.amax(logits, axis=1, keepdims=True)
    return xp.mean(xp.log(xp.sum(xp.exp(logits), axis=1)) - xp.sum(logits * one_hot, axis=1))


def sweep(start, steps):
    u = start.copy()
    for step in range(steps):
        i = step % len(u)
        u[i] = np.cos(u[i - 1] * u[i])
    return u[0]


class Case(NamedTuple):
    title: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    wrt: tuple[int, ...]
    limit: float = 5
    for_peers: Callable[..., Any] | None = None


def cases() -> list[Case]:
    rng = np.random.default_rng(0)

    def drawn(*shapes: Any) -> tuple[np.ndarray, ...]:
        return tuple(0.1 * rng.standard_normal(shape) for shape in shapes)

    network = (*drawn((256, 256), 256, (256, 10), 10, (256, 256)), np.eye(10)[rng.integers(0, 10, 256)])
    return [
        Case("Rosenbrock loop, 200 terms", rosenbrock, drawn(200), (0,)),
        Case("Lotka-Volterra, 100 RK4 steps", predator_prey, (np.array([1.1, 0.9, 1.3, 0.7]), *drawn(100)), (0,)),
        Case("Heat equation in place, 200 steps", heat, (*drawn(256), 0.2), (0, 1), 5, heat_without_updates),
        Case("RNN, 50 steps of 32 units", recurrent, drawn((32, 32), (32, 8), 32, (50, 8), (50, 32)), (0, 1, 2)),
        Case("MLP, 256 x 256, batch 256", perceptron, network, (0, 1, 2, 3), 2.6),
    ]


def torch_gradient(function: Callable[..., Any], args: tuple[Any, ...], wrt: tuple[int, ...]) -> Callable[[], Any]:
    tensors = [torch.tensor(np.array(arg), requires_grad=i in wrt) for i, arg in enumerate(args)]
    return lambda: torch.autograd.grad(function(*tensors, torch), [tensors[i] for i in wrt])


def seconds_each(rounds: int, **runs: Callable[[], object]) -> dict[str, float]:
    """Seconds for one call. Calls are repeated, because one of compiled code is too short for the clock."""
    counts = {name: max(1, int(0.005 / max(seconds, 1e-5))) for name, seconds in race(2, **runs).items()}

    def repeat(name: str) -> None:
        for _ in range(counts[name]):
            runs[name]()

    best = race(rounds, **{name: partial(repeat, name) for name in runs})
    return {name: best[name] / counts[name] for name in runs}


def assert_same(found: Any, expected: Any, count: int) -> None:
    for a, b in zip(found if count > 1 else [found], expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-10)


def cost_row(case: Case, rounds: int = 15) -> Row:
    title, function, args, wrt, limit, for_peers = case
    ours = partial(source.grad(function, wrt), *args, np)
    peers = {
        "autograd": partial(autograd.grad(for_peers or function, wrt), *args, autograd.numpy),
        "PyTorch": torch_gradient(for_peers or function, args, wrt),
    }
    for peer in peers.values():
        assert_same(ours(), peer(), len(wrt))
    best = seconds_each(rounds, function=partial(function, *args, np), ours=ours, **peers)
    cost = {name: seconds / best["function"] for name, seconds in best.items()}
    beside = ", ".join(f"{name} {cost[name]:.1f}x" for name in peers)
    figure = f"{cost['ours']:.1f}x the NumPy function"
    return Row(f"Gradient: {title}", figure, beside, f"at most {limit}x", cost["ours"] <= limit)


def jit_row(case: Case, rounds: int = 15) -> Row:
    function = partial(case.function, xp=np)
    plain, compiled = (partial(source.grad(function, case.wrt, jit=jit), *case.args) for jit in (False, True))
    compiling = race(1, first_call=compiled)["first_call"]
    assert_same(compiled(), plain() if len(case.wrt) > 1 else [plain()], len(case.wrt))
    best = seconds_each(rounds, plain=plain, compiled=compiled)
    figure = f"{best['plain'] / best['compiled']:.1f}x as fast, after {compiling:.1f} s to compile"
    return Row(f"jit=True: {case.title}", figure, "jit=False")


def peak_bytes(run: Callable[[], object]) -> int:
    run()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def tape_row(size: int, steps: int = 20_000) -> Row:
    """Both runs are long enough for the tape, and not the arrays, to set the peak."""
    gradient, start = source.grad(sweep), np.ones(size)
    short, long = (peak_bytes(partial(gradient, start, count)) for count in (steps, 2 * steps))
    each = (long - short) / steps
    case = f"Tape: writing one element of {size:,}"
    return Row(case, f"{each:.0f} bytes a write", f"{start.nbytes:,} for a copy", "at most 500", each <= 500)


def measure() -> Iterator[Row]:
    torch.set_num_threads(1)
    yield from map(cost_row, cases())
    yield from map(jit_row, cases()[:3])
    yield from map(tape_row, (1_000, 100_000))


if __name__ == "__main__":
    show(measure())
