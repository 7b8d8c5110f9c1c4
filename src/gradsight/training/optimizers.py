"""Update rules that tolerate another process writing the same tensors. Alone, they equal ``torch.optim``'s.

A rule updates its slots in place, and returns the direction that the weights should move against.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_EPSILON = 1e-8
_ADAM_MEMORY = 0.999
_RMSPROP_MEMORY = 0.99
_LARGEST_ADAM_STEP = 32.0  # 1 / sqrt(1 - 0.999), which no step reaches without a race


class Optimizer(NamedTuple):
    slots: tuple[str, ...]
    direction: Callable[[Tensor, Sequence[Tensor], float, int], Tensor]


def _sgd(gradient: Tensor, slots: Sequence[Tensor], momentum: float, step: int) -> Tensor:
    (velocity,) = slots
    return torch.add(gradient, velocity, alpha=momentum, out=velocity) if momentum else gradient


def _root_mean_square(gradient: Tensor, square: Tensor, memory: float) -> Tensor:
    # Built from a private copy, so the result holds this gradient even if another worker overwrites the slot.
    mine = square.lerp(gradient.abs().square(), 1 - memory)
    square.copy_(mine)
    return mine.sqrt_()


def _adam(gradient: Tensor, slots: Sequence[Tensor], momentum: float, step: int) -> Tensor:
    mean, square = slots
    scale = _root_mean_square(gradient, square, _ADAM_MEMORY).div_((1 - _ADAM_MEMORY**step) ** 0.5).add_(_EPSILON)
    direction = mean.lerp_(gradient, 1 - momentum).div(scale).div_(1 - momentum**step)
    # A race can keep a gradient in the mean and lose it from the square, which would divide by almost nothing.
    return direction.clamp_(-_LARGEST_ADAM_STEP, _LARGEST_ADAM_STEP)


def _rmsprop(gradient: Tensor, slots: Sequence[Tensor], momentum: float, step: int) -> Tensor:
    velocity, square = slots
    scale = _root_mean_square(gradient, square, _RMSPROP_MEMORY).add_(_EPSILON)
    return _sgd(gradient / scale, [velocity], momentum, step)


OPTIMIZERS = {
    "sgd": Optimizer(("velocity",), _sgd),
    "adam": Optimizer(("mean", "square"), _adam),
    "rmsprop": Optimizer(("velocity", "square"), _rmsprop),
}
