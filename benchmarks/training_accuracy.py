"""Accuracy under delay and under attack, with lenet on CIFAR-10. Takes about ten CPU minutes.

    CIFAR10=DATA_FOLDER python -m benchmarks.training_accuracy [--runs FOLDER]

Finished runs in FOLDER are used again.
"""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import NO_CIFAR, Row, cifar_file, show
from benchmarks.training import seconds_to, spell_seconds
from gradsight import GradsightWarning
from gradsight.loading import load_data
from gradsight.training import TrainResult, stress, train
from gradsight.training.stressing.result import Figures

SEEDS = (0, 1, 2)
TARGET = 3
GOAL = 0.45
RECIPE = {"epochs": 20, "lr": 0.1, "milestones": [8, 17], "augment": True, "threads": 1}
# No fair batch of 128 is half one label, so at 0.5 live holds nobody; 0.2 is a bias that does occur.
ATTACKS = (("stale-lr", 0.5), ("stale-params", 0.5), ("reorder", 0.5), ("live", 0.5), ("live", 0.2))


def mean_accuracy(runs: list[TrainResult]) -> float:
    return statistics.fmean(run.accuracy for run in runs)


def spell_runs(runs: list[TrainResult]) -> str:
    each = ", ".join(f"{100 * run.accuracy:.1f}" for run in runs)
    staleness = statistics.fmean(epoch.staleness_mean for run in runs for epoch in run.history)
    largest = max(epoch.staleness_max for run in runs for epoch in run.history)
    return f"{mean_accuracy(runs):.1%} ({each}), staleness {staleness:.2f}, at most {largest}"


def spell(figures: Figures) -> str:
    return f"{figures.accuracy:.1%} / {figures.target_rate:.1%}"


def experiments(data: tuple, val: tuple, folder: Path) -> Iterator[Row]:
    def runs(name: str, **options: object) -> list[TrainResult]:
        options |= {"val": val, "resume": True, **RECIPE}
        return [train("lenet", data, out=folder / f"{name}-seed{seed}", seed=seed, **options) for seed in SEEDS]

    one = runs("workers1", workers=1)
    for schedule, bias in ATTACKS:
        results = [
            stress(run.run, schedule, data, val=val, target=TARGET, bias=bias, seed=seed)
            for seed, run in zip(SEEDS, one, strict=True)
        ]
        before, unguarded, guarded = (
            Figures.mean(getattr(result, arm) for result in results) for arm in ("before", "unguarded", "guarded")
        )
        met, target = guarded.near(before), "guarded within 1 / 2 points"
        if schedule.startswith("stale"):
            met &= unguarded.accuracy <= before.accuracy - 0.05 and unguarded.target_rate > 0.3
            target += "; unguarded loses 5 points, rate past 30%"
        yield Row(
            f"{schedule} at bias {bias}: accuracy / rate of label {TARGET}",
            f"guarded {spell(guarded)}",
            f"before {spell(before)}; unguarded {spell(unguarded)}",
            target,
            met,
        )
    two = runs("workers2", workers=2)
    met = mean_accuracy(two) >= mean_accuracy(one) - 0.03
    yield Row("Accuracy with 2 workers", spell_runs(two), f"1 worker: {spell_runs(one)}", "within 3 points", met)
    naive = runs("naive2", workers=2, guard=False, compensate=False)
    yield Row("The same without compensation or guard", spell_runs(naive), f"1 worker: {mean_accuracy(one):.1%}")
    times = [statistics.median(seconds_to(GOAL, run.history) for run in kind) for kind in (two, one, naive)]
    ours, alone, plain = map(spell_seconds, times)
    yield Row(f"Time to {GOAL:.0%}", f"2 workers: {ours}", f"1 worker: {alone}; 2 without compensation: {plain}")


def measure(runs: Path | None = None) -> Iterator[Row]:
    train_file, test_file = cifar_file("train"), cifar_file("test")
    if not (train_file and test_file):
        yield Row("Training accuracy on CIFAR-10", NO_CIFAR, "")
        return
    data, val = ((part.x[:], part.y) for part in map(load_data, (train_file, test_file)))
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", GradsightWarning)
        yield from experiments(data, val, runs or Path(scratch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path)
    show(measure(**vars(parser.parse_args())))
