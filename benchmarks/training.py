"""Throughput and time to accuracy of ``gradsight.training``. Needs two idle cores; times are on the wall clock.

Accuracy on CIFAR-10, which needs the data and much longer, is in ``benchmarks.training_accuracy``.
"""

import math
import multiprocessing
import statistics
import tempfile
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from benchmarks import hogwild
from benchmarks.harness import Row, show
from gradsight import GradsightWarning, demo
from gradsight.training import Epoch, train
from gradsight.training.models import lenet


def history(model: nn.Module | str, data: object, **options: object) -> Sequence[Epoch]:
    with tempfile.TemporaryDirectory() as out, warnings.catch_warnings():
        warnings.simplefilter("ignore", GradsightWarning)
        return train(model, data, out=out, threads=1, **options).history


def seconds_to(accuracy: float, epochs: Sequence[Epoch]) -> float:
    return next((epoch.seconds for epoch in epochs if epoch.accuracy >= accuracy), math.inf)


def spell_seconds(seconds: float) -> str:
    return "never" if math.isinf(seconds) else f"{seconds:.1f} s"


def throughput(count: int, rounds: int) -> Iterator[Row]:
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8, generator=generator)
    labels = torch.randint(10, (count,), generator=generator)
    epochs = 3

    def ours(workers: int, guard: bool = True) -> float:
        options = {"workers": workers, "guard": guard, "epochs": epochs, "lr": 0.01, "augment": True}
        first, *_, last = history("lenet", (images, labels), **options)
        return (last.samples - first.samples) / (last.seconds - first.seconds)

    def independent() -> float:
        rates = multiprocessing.get_context("fork").SimpleQueue()
        return sum(hogwild.in_two_processes(lambda _: rates.put(ours(1)), rates))

    runs = {
        "guarded": lambda: ours(2),
        "unguarded": lambda: ours(2, guard=False),
        "usual": lambda: hogwild.samples_per_second(lenet((3, 32, 32), 10), images, labels, epochs),
        "independent": independent,
    }
    rates = [[run() for run in runs.values()] for _ in range(rounds)]
    guarded = statistics.median(each[0] for each in rates)
    # A shared machine's speed drifts, so each peer is set beside the guarded run of its own round.
    unguarded, usual, apart = (guarded * statistics.median(r[peer] / r[0] for r in rates) for peer in (1, 2, 3))
    yield Row(
        "Train lenet with augmentation, 2 workers",
        f"{guarded:,.0f} samples/s, {guarded / usual:.1f}x",
        f"usual Hogwild loop, same model: {usual:,.0f}",
        "at least 1.5x",
        guarded >= 1.5 * usual,
    )
    cost = 1 - guarded / unguarded
    yield Row("Cost of the guard", f"{cost:.1%}", f"no guard: {unguarded:,.0f} samples/s", "at most 5%", cost <= 0.05)
    yield Row(
        "Scaling to 2 workers",
        f"{guarded / apart:.0%}",
        f"two independent runs: {apart:,.0f} samples/s",
        "at least 85%",
        guarded >= 0.85 * apart,
    )


def dense_race(seeds: int, epochs: int) -> Row:
    data, val = ((part.x[:], part.y) for part in (demo.train_data(), demo.test_data()))
    goal, options = 0.75, {"val": val, "epochs": epochs, "batch_size": 64, "lr": 0.05, "milestones": [7, 10]}

    def median(**more: object) -> float:
        runs = (history("lenet", data, seed=seed, **options, **more) for seed in range(seeds))
        return statistics.median(seconds_to(goal, run) for run in runs)

    two, one, naive = median(workers=2), median(workers=1), median(workers=2, guard=False, compensate=False)
    return Row(
        f"Time to {goal:.0%}, lenet on the demo images",
        f"2 workers: {spell_seconds(two)}",
        f"1 worker: {spell_seconds(one)}; 2 without compensation: {spell_seconds(naive)}",
    )


class BagOfWords(nn.Module):
    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(words, classes, mode="sum", sparse=True)
        nn.init.normal_(self.table.weight, std=0.01)

    def forward(self, texts: torch.Tensor) -> torch.Tensor:
        return self.table(texts)


def texts(count: int, words: int, classes: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Texts of 32 words. A fifth come from the share of the vocabulary that belongs to the text's class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    drawn = torch.randint(words, (count, 32), generator=generator)
    telling = torch.rand(count, 32, generator=generator) < 0.2
    return torch.where(telling, drawn - drawn % classes + labels[:, None], drawn), labels


def sparse_race(count: int, seeds: int, epochs: int) -> Row:
    words, classes, goal = 50_000, 10, 0.75
    data, val = texts(count, words, classes, 0), texts(2000, words, classes, 1)
    options = {"val": val, "epochs": epochs, "batch_size": 512, "lr": 1.0, "momentum": 0, "weight_decay": 0}

    def median(workers: int) -> float:
        runs = (history(BagOfWords(words, classes), data, workers=workers, seed=s, **options) for s in range(seeds))
        return statistics.median(seconds_to(goal, run) for run in runs)

    two, one = median(2), median(1)
    return Row(
        f"Time to {goal:.0%}, sparse embedding of {words:,} words",
        f"2 workers: {spell_seconds(two)}",
        f"1 worker: {spell_seconds(one)}",
        "faster than 1 worker",
        two < one,
    )


def measure() -> Iterator[Row]:
    yield from throughput(count=6400, rounds=9)
    yield dense_race(seeds=3, epochs=12)
    yield sparse_race(count=100_000, seeds=3, epochs=3)


if __name__ == "__main__":
    show(measure())
