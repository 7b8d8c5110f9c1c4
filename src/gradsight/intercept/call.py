"""One intercepted call."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from gradsight import ops

_OPERATORS = frozenset(["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"])
_IN_PLACE_OPERATORS = frozenset(f"__i{name}__" for name in (*_OPERATORS, "lshift", "rshift")) | {"__setitem__"}


def tensors_in(nest: Any, kind: type = torch.Tensor) -> Iterator[Any]:
    """The instances of `kind` inside nested tuples, lists and dicts."""
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, (tuple, list)):
        for item in nest:
            yield from tensors_in(item, kind)
    elif isinstance(nest, dict):
        for item in nest.values():
            yield from tensors_in(item, kind)


def map_tensors(change: Callable[[Any], Any], nest: Any, kind: type = torch.Tensor) -> Any:
    """The same nest, with `change` applied to each instance of `kind`."""
    if isinstance(nest, kind):
        return change(nest)
    if isinstance(nest, (tuple, list)):
        items = [map_tensors(change, item, kind) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_make") else type(nest)(items)
    if isinstance(nest, dict):
        changed = {key: map_tensors(change, item, kind) for key, item in nest.items()}
        return changed if type(nest) is dict else _like(nest, changed)
    return nest


def _like(mapping: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    copied = copy.copy(mapping)
    for key, item in items.items():
        copied[key] = item
    return copied


@lru_cache(maxsize=4096)
def _spelling(func: Callable[..., Any]) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):  # a property, such as Tensor.T
        name = getattr(getattr(func, "__self__", None), "__name__", name)
    return name.partition(".")[0]  # ATen overloads are called "add.Tensor"


@dataclass(slots=True)
class Call:
    """A PyTorch function, method or ATen operator with its arguments."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The bare name: ``add`` for ``torch.add``, ``Tensor.add_`` and ``Tensor.__add__``."""
        spelling = _spelling(self.func)
        return spelling[3:-2] if spelling in _IN_PLACE_OPERATORS - {"__setitem__"} else spelling.strip("_")

    @property
    def op(self) -> ops.Op | None:
        return ops.named(self.name)

    @property
    def in_place(self) -> bool:
        """Whether the call writes to its first argument."""
        spelling = _spelling(self.func)
        trailing = spelling.endswith("_") and not spelling.endswith("__")
        return trailing or spelling in _IN_PLACE_OPERATORS or bool(self.kwargs.get("inplace"))

    def tensors(self, kind: type = torch.Tensor) -> list[Any]:
        return list(tensors_in((self.args, self.kwargs), kind))

    def map(self, change: Callable[[Any], Any], kind: type = torch.Tensor) -> "Call":
        """The same call on changed tensors. They are changed in the order of `tensors`."""
        args = map_tensors(change, self.args, kind)
        return Call(self.func, args, map_tensors(change, self.kwargs, kind) if self.kwargs else self.kwargs)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)
