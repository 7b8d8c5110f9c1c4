"""A model, with what it knows about its inputs and classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image


@dataclass(frozen=True)
class LoadedModel:
    model: Callable[..., Any]
    classes: tuple[str, ...] | None = None
    prepare: Callable[[Image], Image] | None = None
    """The resize and crop that the model's images go through."""
