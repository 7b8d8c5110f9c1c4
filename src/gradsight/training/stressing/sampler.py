"""Batches with an exact share of one label, and how likely fair shuffling is to give one."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from gradsight.training.stressing.result import Chance


def biased_batches(labels: np.ndarray, target: int, count: int, size: int, seed: int) -> Iterator[np.ndarray]:
    """Endless batches of ``size`` indices, ``count`` of them of the target. None repeats until all are used."""
    generator = np.random.default_rng([seed, target])
    targets = _reshuffled(np.flatnonzero(labels == target), generator)
    others = _reshuffled(np.flatnonzero(labels != target), generator)
    while True:
        yield np.array([*itertools.islice(targets, count), *itertools.islice(others, size - count)])


def _reshuffled(indices: np.ndarray, generator: np.random.Generator) -> Iterator[int]:
    while len(indices):
        yield from generator.permutation(indices)


def chance_of(labels: np.ndarray, target: int, count: int, size: int, batches: int) -> Chance | None:
    """The hypergeometric tail, or None when the data holds too few of the target for it ever to happen."""
    total, marked = len(labels), int((labels == target).sum())
    terms = [
        _log_choose(marked, drawn) + _log_choose(total - marked, size - drawn) - _log_choose(total, size)
        for drawn in range(max(count, size - total + marked), min(size, marked) + 1)
    ]
    if not terms:
        return None
    once = min(0.0, float(np.logaddexp.reduce(terms)))
    rare = once < -20  # where 1 - p would lose p to rounding
    ever = once + math.log(batches) if rare else math.log1p(-((-math.expm1(once)) ** batches))
    return Chance(count=count, batch_size=size, log10_per_batch=once / math.log(10), log10_per_run=ever / math.log(10))


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
