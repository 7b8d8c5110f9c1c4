"""Reading an autograd graph, and asking it for gradients that may be zero."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Node = Any


class TrustedFunction(torch.autograd.Function):
    """Marks the Functions of this package, whose backward passes can be differentiated to any order."""


class CustomFunction(NamedTuple):
    name: str
    is_once_differentiable: bool


@dataclass
class Survey:
    """`dependent` holds the nodes that lead to an input. `has_weights` says whether any other leaf wants a gradient."""

    dependent: set[Node] = field(default_factory=set)
    has_weights: bool = False

    def custom_functions(self) -> list[CustomFunction]:
        """The user's autograd Functions, in Python or C++, that lie between the inputs and the outputs."""
        found = set()
        for node in self.dependent:
            function = getattr(type(node), "_forward_cls", None)
            if function is not None and not issubclass(function, TrustedFunction):
                found.add(CustomFunction(function.__name__, _is_once_differentiable(function.backward)))
            elif "CppNode" in node.name():
                found.add(CustomFunction(node.name(), False))
        return sorted(found)


def _is_once_differentiable(backward: Any) -> bool:
    while hasattr(backward, "__wrapped__"):
        if hasattr(backward, "__code__") and backward.__code__.co_qualname.startswith("once_differentiable"):
            return True
        backward = backward.__wrapped__
    return False


def survey(ends: Iterable[Node], starts: Collection[Node]) -> Survey:
    """Walk back from the nodes `ends`, no further than `starts`."""
    found = Survey(set(starts))
    seen = set(starts)
    todo: list[tuple[Node, list[Node] | None]] = [(node, None) for node in ends if node is not None]
    while todo:
        node, parents = todo.pop()
        if parents is not None:
            if not found.dependent.isdisjoint(parents):
                found.dependent.add(node)
        elif node not in seen:
            seen.add(node)
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            found.has_weights |= not parents
            todo.append((node, parents))
            todo += [(parent, None) for parent in parents]
    return found


def pull(y: Tensor, inputs: Sequence[Tensor], cotangent: Tensor, *, graph: bool = True) -> list[Tensor | None]:
    """The vector-Jacobian product for each input, or None where `y` does not depend on it."""
    if not y.requires_grad:
        return [None] * len(inputs)
    return list(torch.autograd.grad(y, inputs, cotangent, retain_graph=True, create_graph=graph, allow_unused=True))


def vjp(y: Tensor, x: Tensor, cotangent: Tensor, *, graph: bool = True) -> Tensor:
    (gradient,) = pull(y, [x], cotangent, graph=graph)
    return torch.zeros_like(x) if gradient is None else gradient


def transpose(y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A pair whose Jacobian is the transpose of that of `y` by `x`, so that pulling through it pushes through `y`.

    This stands in for PyTorch's forward mode, which is wrong in silence when nested (layer_norm, det, Functions).
    """
    cotangent = torch.zeros_like(y, requires_grad=True)
    return vjp(y, x, cotangent), cotangent
