"""The products that parties can take of two secrets. Each is linear in both arguments and wraps modulo 2^64."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from gradsight.mpc.randomness import Words

_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "mul": torch.mul,
    "matmul": torch.matmul,
    "conv2d": functional.conv2d,
}


class Bilinear(NamedTuple):
    """A product by name, with its options (stride, padding, ...), so that the dealer can be told of it."""

    name: str
    options: tuple[Any, ...] = ()

    def __call__(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return _KERNELS[self.name](x, y, *self.options)

    def on_words(self, x: Words, y: Words) -> Words:
        return self(torch.from_numpy(x), torch.from_numpy(y)).contiguous().numpy()

    def words_needed(self, x: Sequence[int], y: Sequence[int]) -> int:
        """A bound on the memory that the product of these shapes takes."""
        if self.name == "matmul" and min(len(x), len(y)) > 1:
            copies = math.prod(y[-2:]) if len(y) > 2 else 0
            return math.prod(np.broadcast_shapes(x[:-2], y[:-2])) * (x[-2] * (x[-1] + y[-1]) + copies)
        if self.name == "conv2d":
            stride, padding = self.options[1:3]
            margin = 0 if isinstance(padding, str) else 2 * int(np.max(padding))
            places = math.prod((length + margin) // max(int(np.min(stride)), 1) + 1 for length in x[-2:])
            return math.prod(x[:-3]) * places * max(y[0], x[-3] * math.prod(y[2:]))
        return math.prod(np.broadcast_shapes(x, y)) if self.name == "mul" else math.prod(x) + math.prod(y)


ELEMENTWISE = Bilinear("mul")
MATMUL = Bilinear("matmul")
