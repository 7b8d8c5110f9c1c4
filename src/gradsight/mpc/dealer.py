"""The dealer: it prepares correlated randomness from shapes alone.

The dealer shares one key with each party, so a random share costs no message. For a value that depends on the
masks, every party but the last still draws its share, and the last party is sent the remainder. Each recipe here
draws in the same order as its protocol in `protocols`.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsight.errors import GradsightError
from gradsight.mpc.bilinear import Bilinear
from gradsight.mpc.bits import bit_planes, spread
from gradsight.mpc.randomness import Stream, Words, fresh_key
from gradsight.mpc.ranges import check_memory

Shape = Sequence[int]
TREE_LEVELS = (16, 8, 4, 2, 1)  # nodes on each level of the borrow tree, above its 32 leaves of two bits


def unsigned_quotient(words: Words, divisor: int) -> Words:
    unsigned = words.view(np.uint64)
    quotient = unsigned // divisor if divisor & (divisor - 1) else unsigned >> (divisor.bit_length() - 1)
    return quotient.view(np.int64)


class _Deal:
    """One order being prepared."""

    def __init__(self, streams: list[Stream], memory_bytes: int) -> None:
        self.streams, self.memory_bytes = streams, memory_bytes
        self.remainders: list[Words] = []

    def random(self, shape: Shape, combine: np.ufunc = np.add) -> Words:
        check_memory(math.prod(shape), self.memory_bytes)
        total = self.streams[0].draw(shape)
        for stream in self.streams[1:]:
            combine(total, stream.draw(shape), out=total)
        return total

    def product_of_masks(self, described: Any, x_shape: Shape, y_shape: Shape, combine: np.ufunc = np.add) -> Words:
        product = Bilinear(*described)
        check_memory(product.words_needed(x_shape, y_shape), self.memory_bytes)
        return product.on_words(self.random(x_shape, combine), self.random(y_shape, combine))

    def give(self, value: Words, remove: np.ufunc = np.subtract) -> None:
        for stream in self.streams[:-1]:
            share = stream.draw(value.shape)
            value = remove(value, share, out=share)
        self.remainders.append(value)


def _truncation(deal: _Deal, size: int, divisor: int, bias: Words | None = None) -> None:
    mask = deal.random((size,))
    if bias is not None:
        mask += bias
    signed = mask // divisor
    deal.give(signed)
    deal.give(unsigned_quotient(mask, divisor) - signed)


def _triple(deal: _Deal, product: Any, x_shape: Shape, y_shape: Shape) -> None:
    deal.give(deal.product_of_masks(product, x_shape, y_shape))


def _truncated_triple(deal: _Deal, product: Any, x_shape: Shape, y_shape: Shape, divisor: int) -> None:
    bias = -deal.product_of_masks(product, x_shape, y_shape).reshape(-1)
    _truncation(deal, bias.size, divisor, bias)


def _mirrored_triple(deal: _Deal, product: Any, x_shape: Shape, y_shape: Shape, divisor: int) -> None:
    bias = deal.product_of_masks(product, x_shape, y_shape, np.subtract).reshape(-1)
    bias <<= 1
    _truncation(deal, bias.size, 2 * divisor, bias)


def _sign(deal: _Deal, columns: int, with_product: bool) -> None:
    mask = deal.random((64, columns))
    planes = bit_planes(mask)
    pairs = planes[0::2] & planes[1::2]
    pairs[-1] = 0  # the top bit takes no part in the borrow
    deal.give(planes, np.bitwise_xor)
    deal.give(pairs, np.bitwise_xor)
    gates = deal.random((3, sum(TREE_LEVELS), columns), np.bitwise_xor)
    deal.give(gates[:2] & gates[2], np.bitwise_xor)
    flip = spread(deal.random((columns,), np.bitwise_xor))
    deal.give(-flip)
    if with_product:
        flip &= mask
        deal.give(flip)


_RECIPES: dict[str, Callable[..., None]] = {
    "truncation": _truncation,
    "triple": _triple,
    "truncated triple": _truncated_triple,
    "mirrored triple": _mirrored_triple,
    "sign": _sign,
}


class Dealer:
    """Serves one group of parties. Steps only count up and streams only move on, so nothing is dealt twice."""

    def __init__(self, parties: int, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self.keys = [fresh_key() for _ in range(parties)]
        self._step = -1
        self._streams: list[Stream] = []
        self._lock = threading.Lock()

    def deal(self, step: int, recipe: str, sizes: Sequence[Any]) -> list[Words]:
        """What the last party needs for its next protocol in `step`."""
        with self._lock:
            if step < self._step:
                raise GradsightError(f"The dealer is past step {step}, and never deals the same masks twice.")
            if step > self._step:
                self._step, self._streams = step, [Stream(key, step) for key in self.keys]
            deal = _Deal(self._streams, self._memory_bytes)
            _RECIPES[recipe](deal, *sizes)
            return deal.remainders
