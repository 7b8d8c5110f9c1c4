"""What an operation is, and how it finds its implementation for an array."""

import sys
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any


class Trait(Flag):
    NONE = 0
    ELEMENTWISE = auto()
    LINEAR = auto()
    STEP = auto()  # piecewise constant: the exact derivative is zero
    STAIRCASE = auto()  # a step that follows its input, as rounding does
    PIECEWISE_LINEAR = auto()  # the second derivative is zero
    SATURATING = auto()  # the slope vanishes over part of the domain


@dataclass(frozen=True, eq=False)
class Op:
    """An operation. Calling it runs it in the library of its arguments, so a rule is a plain function."""

    name: str
    traits: Trait

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        torch = sys.modules.get("torch")
        if torch is not None and any(isinstance(arg, torch.Tensor) for arg in args):
            return getattr(torch, self.name)(*args, **kwargs)
        return getattr(np, self.name)(*args, **kwargs)


_BY_NAME: dict[str, Op] = {}


def define(name: str, traits: Trait, *aliases: str) -> Op:
    op = Op(name, traits)
    _BY_NAME.update(dict.fromkeys((name, *aliases), op))
    return op


def named(name: str) -> Op | None:
    """The operation that NumPy, PyTorch or ATen calls `name`, if it is in the vocabulary."""
    return _BY_NAME.get(name)
