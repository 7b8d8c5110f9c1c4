"""The products that parties can take of two secrets. Each is linear in both arguments and wraps modulo 2^64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from gradsight.mpc.randomness import Words

_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "mul": torch.mul,
    "matmul": torch.matmul,
    "conv2d": functional.conv2d,
}


class Bilinear(NamedTuple):
    """A product by name, with its options (stride, padding, ...), so that the dealer can be told which one to prepare."""

    name: str
    options: tuple[Any, ...] = ()

    def __call__(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return _KERNELS[self.name](x, y, *self.options)

    def on_words(self, x: Words, y: Words) -> Words:
        return self(torch.from_numpy(x), torch.from_numpy(y)).contiguous().numpy()


ELEMENTWISE = Bilinear("mul")
MATMUL = Bilinear("matmul")
