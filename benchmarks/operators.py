"""The Laplacian beside the nested autograd loop, and Jacobians beside a loop and torch.func."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import Row, race, show
from gradsight import operators

BATCH = 1024
SPEEDUPS = {2: 1.4, 10: 1.8, 50: 2.2}  # by input dimension


def mlp(inputs: int, width: int, outputs: int = 1, depth: int = 4) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([inputs, *[width] * depth]):
        layers += [nn.Linear(before, after), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def looped_laplacian(model: nn.Module, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    terms = [torch.autograd.grad(gradient[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(x.shape[1])]
    return sum(terms[1:], terms[0])[:, None]


def training_step(laplacian: Callable[[nn.Module, Tensor], Tensor], model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    (laplacian(model, x) - 1).square().mean().backward()


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that PyTorch's allocator holds at once during `run`, above what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def laplacian_rows(batch: int = BATCH, rounds: int = 150) -> Iterator[Row]:
    for width, (inputs, target) in itertools.product((64, 256), SPEEDUPS.items()):
        model, x = mlp(inputs, width), torch.rand(batch, inputs)
        torch.testing.assert_close(operators.laplacian(model, x), looped_laplacian(model, x))
        ours, loop = (partial(training_step, way, model, x) for way in (operators.laplacian, looped_laplacian))
        best = race(max(rounds // inputs, 1) + 2, ours=ours, loop=loop)
        case, speedup = f"Laplacian training step, 4 x {width}, {inputs} inputs", best["loop"] / best["ours"]
        yield Row(case, f"{speedup:.2f}x as fast", "nested autograd.grad", f"{target}x", speedup >= target)
        if inputs == max(SPEEDUPS):
            share = peak_bytes(ours) / peak_bytes(loop)
            yield Row(case, f"{share:.2f} of the memory", "nested autograd.grad", "at most 1/3", share <= 1 / 3)


def looped_jacobian(model: nn.Module, x: Tensor, *, per_sample: bool) -> Tensor:
    x = x.detach().requires_grad_()
    y = model(x)
    outputs = y.sum(0) if per_sample else y.flatten()
    rows = torch.stack([torch.autograd.grad(output, x, create_graph=True)[0] for output in outputs])
    return rows.transpose(0, 1) if per_sample else rows.reshape(y.shape + x.shape)


def _jacobian_row(case: str, rounds: int, ours: Callable[[], Tensor], **peers: Callable[[], Tensor]) -> Row:
    torch.testing.assert_close(ours(), peers["loop"]())
    # The margin is narrower than a shared machine's drift, so times are compared within each round.
    # Whoever follows the slowest finds the caches cold, so the order changes.
    orders = itertools.cycle(itertools.permutations({"ours": ours, **peers}.items()))
    times = [race(1, warm=True, **dict(next(orders))) for _ in range(rounds)]
    ratio, rival = max((statistics.median(each["ours"] / each[peer] for each in times), peer) for peer in peers)
    return Row(case, f"{ratio:.2f} of the time", f"{rival}, the best peer", "at most 1.1", ratio <= 1.1)


def jacobian_rows(batch: int = BATCH, size: int = 256, rounds: int = 24) -> Iterator[Row]:
    """Every contestant keeps the graph to the weights."""
    for shape, outputs in (((4,), size), ((size,), 4), ((size,), size), ((size // 16, 4), 4)):
        model, x = mlp(shape[-1], 256, outputs), torch.rand(shape)
        yield _jacobian_row(
            f"Jacobian, input {shape}, {outputs} outputs",
            5 * rounds,  # these take about a millisecond
            partial(operators.Jacobian(model), x),
            loop=partial(looped_jacobian, model, x, per_sample=False),
            jacrev=partial(torch.func.jacrev(model), x),
            jacfwd=partial(torch.func.jacfwd(model), x),
        )
    for inputs, outputs in ((3, 1), (3, 3), (2, 16), (16, 2)):
        model, x = mlp(inputs, 256, outputs), torch.rand(batch, inputs)
        yield _jacobian_row(
            f"Jacobian per sample, {inputs} inputs, {outputs} outputs",
            rounds,
            partial(operators.batch_jacobian, model, x),
            loop=partial(looped_jacobian, model, x, per_sample=True),
            jacrev=partial(torch.vmap(torch.func.jacrev(model)), x),
            jacfwd=partial(torch.vmap(torch.func.jacfwd(model)), x),
        )


def measure() -> Iterator[Row]:
    torch.manual_seed(0)
    yield from laplacian_rows()
    yield from jacobian_rows()


if __name__ == "__main__":
    show(measure())
