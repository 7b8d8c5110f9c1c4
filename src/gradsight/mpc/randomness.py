"""Masks: keys from the operating system, stretched by AES-CTR. No seed of PyTorch or NumPy reaches them."""

import math
import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Words: TypeAlias = NDArray[np.int64]  # elements of the ring modulo 2^64, or 64 bits side by side

KEY_BYTES = 16
_ZEROS = memoryview(bytes(1 << 17))  # small enough to stay in the cache


def fresh_key() -> bytes:
    return os.urandom(KEY_BYTES)


class Stream:
    """Uniform words. Two streams agree when key and step agree, and never overlap otherwise."""

    def __init__(self, key: bytes, step: int = 0) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(step.to_bytes(8, "big") + bytes(8))).encryptor()

    def draw(self, shape: Sequence[int]) -> Words:
        words = np.empty(math.prod(shape), np.int64)
        raw = words.view(np.uint8).data
        for start in range(0, len(raw), len(_ZEROS)):
            part = raw[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(part)], part)
        return words.reshape(shape)


def split(values: Words, parties: int) -> tuple[list[bytes], Words]:
    """Additive shares of `values`: a fresh key in place of each share but the last, and the last share."""
    keys = [fresh_key() for _ in range(parties - 1)]
    last = np.array(values, order="C")
    for key in keys:
        last -= Stream(key).draw(values.shape)
    return keys, last
