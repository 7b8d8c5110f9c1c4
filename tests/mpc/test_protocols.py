"""The integer protocols, against Python's integers."""

import numpy as np
import pytest
import torch

from gradsight import GradsightError
from gradsight.mpc import Dealer, Stream, protocols, split
from gradsight.mpc.bilinear import ELEMENTWISE, MATMUL
from tests.mpc.parties import MEMORY, among, opened

COUNTS = pytest.mark.parametrize("count", [2, 3, 5])


def spanning(bits, size=3000):
    """Integers of every length up to `bits`, with both signs and the edges."""
    rng = np.random.default_rng(bits)
    edges = [sign * (2**bit + off) for bit in range(bits) for off in (-1, 0) for sign in (1, -1)] + [2**bits - 1]
    return np.concatenate([rng.integers(-(2**bits), 2**bits, size) >> rng.integers(0, bits, size), edges])


@COUNTS
def test_the_sign_is_exact_over_the_whole_ring(count):
    x = np.append(spanning(63), -(2**63))
    assert np.array_equal(opened(among(count, protocols.is_negative, x)[0]), x < 0)
    results, parties = among(count, protocols.negative_part, x)
    assert np.array_equal(opened(results), np.minimum(x, 0))
    assert parties[0].rounds == 7


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 0, 2), (65,), (5, 7, 11)])
def test_any_shape_works_also_in_several_batches(shape, monkeypatch):
    monkeypatch.setattr(protocols, "_SIGNS_AT_ONCE", 128)
    x = np.random.default_rng(0).integers(-9, 9, shape) * 4
    assert np.array_equal(opened(among(2, protocols.negative_part, x)[0]), np.minimum(x, 0))
    assert np.array_equal(opened(among(2, lambda party, a: protocols.truncate(party, a, 4), x)[0]), x // 4)
    squares, _ = among(2, lambda party, a: protocols.multiply(party, ELEMENTWISE, a, a, 4), x)
    assert np.array_equal(opened(squares), x * x // 4)


@COUNTS
@pytest.mark.parametrize("divisor", [2, 3, 1000, 2**16, 2**50])
def test_truncation_never_wraps_and_rounds_to_a_neighbour(count, divisor):
    limit = 2**62 - divisor
    x = spanning(62).clip(-limit, limit)
    result = opened(among(count, lambda party, a: protocols.truncate(party, a, divisor), x)[0])
    assert np.all((result == x // divisor) | (result == -(-x // divisor)))


def test_truncation_has_no_bias():
    x = np.full(40_000, -3 * 2**14)
    result = opened(among(2, lambda party, a: protocols.truncate(party, a, 2**16), x)[0])
    assert result.mean() == pytest.approx(-0.75, abs=0.015)  # seven standard errors


@COUNTS
def test_products_without_truncation_are_exact_in_the_ring(count):
    x, y = spanning(63)[:600].reshape(20, 30), spanning(62)[:300].reshape(30, 10)
    result = opened(among(count, lambda party, a, b: protocols.multiply(party, MATMUL, a, b), x, y)[0])
    assert np.array_equal(result.view(np.uint64), (x.astype(object) @ y.astype(object)) % 2**64)


@COUNTS
@pytest.mark.parametrize("divisor", [1000, 2**16])
def test_truncated_products_hold_up_to_their_limit(count, divisor):
    x = spanning(40)
    y = (2**61 - 2**20) // np.maximum(np.abs(x), 1) * np.resize([1, -1, 1], x.size)
    results, parties = among(count, lambda party, a, b: protocols.multiply(party, ELEMENTWISE, a, b, divisor), x, y)
    assert np.abs(opened(results) - x * y // divisor).max() <= 1
    assert parties[0].rounds == 2


@COUNTS
def test_truncated_matrix_products_hold_up_to_their_limit(count):
    x, y = np.stack([spanning(30)] * 2, 1), np.array([[2**30 - 1, -(2**30) + 1, 3]] * 2)
    results, _ = among(count, lambda party, a, b: protocols.multiply(party, MATMUL, a, b, 2**16), x, y)
    assert np.abs(x @ y).max() > 2**60
    assert np.abs(opened(results) - (x @ y >> 16)).max() <= 1


def test_masks_ignore_the_seeds_of_pytorch_and_numpy():
    def shares():
        torch.manual_seed(0)
        np.random.seed(0)
        return split(np.zeros(64, np.int64), 2)[1]

    assert not (shares() == shares()).any()


def test_streams_of_different_steps_share_no_word():
    words = np.concatenate([Stream(bytes(16), step).draw((40_000,)) for step in (0, 1, 2)])
    assert np.unique(words).size == words.size


def test_the_dealer_never_deals_a_mask_twice():
    dealer = Dealer(2, MEMORY)
    dealt = [dealer.deal(step, "truncation", (100, 4))[0] for step in (3, 3, 4)]
    assert np.unique(dealt).size == 300
    with pytest.raises(GradsightError, match="never deals the same masks twice"):
        dealer.deal(3, "truncation", (100, 4))
