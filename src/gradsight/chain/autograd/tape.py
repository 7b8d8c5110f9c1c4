"""The graph that a forward pass leaves, and the backward pass over it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradsight.errors import GradsightError

_SMALLEST_APPLIED = 2**-8


class Cotangent(NamedTuple):
    """``value * factor``. A small factor, such as a mean's, is applied late: in fixed point it could round to zero."""

    value: Any
    factor: float = 1.0

    def settled(self) -> Any:
        return self.value if self.factor == 1 else self.value * self.factor

    def plus(self, other: "Cotangent") -> "Cotangent":
        large, small = (self, other) if abs(self.factor) >= abs(other.factor) else (other, self)
        ratio = small.factor / large.factor if large.factor else 1.0
        return Cotangent(large.value + Cotangent(small.value, ratio).settled(), large.factor)

    def before_product(self) -> "Cotangent":
        """Applying the factor here costs less than on a weight's gradient, if it loses little."""
        return Cotangent(self.settled()) if abs(self.factor) >= _SMALLEST_APPLIED else self


@dataclass(eq=False)
class Memory:
    """Shared by a tensor and its views. `writes` counts changes in place, and `rebinds` those that were tracked."""

    writes: int = 0
    rebinds: int = 0


@dataclass(eq=False, repr=False)
class Node:
    """One operation, or a leaf if it has no `pull`. `pull` gives a cotangent for each parent."""

    name: str
    parents: tuple["Node", ...] = ()
    pull: Callable[[Cotangent], Iterable[Cotangent]] | None = None
    saved: tuple[tuple[Memory, int], ...] = ()
    grad: Any = None
    hooks: list[Callable[[Any], object]] = field(default_factory=list)

    def register_prehook(self, hook: Callable[[Any], object]) -> None:
        self.hooks.append(hook)

    def __repr__(self) -> str:
        return f"<{self.name} backward>"


def _in_reverse(roots: list[Node]) -> list[Node]:
    """Each node before its parents."""
    order, seen, pending = [], set(), [(root, False) for root in roots]
    while pending:
        node, finished = pending.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending.extend((parent, False) for parent in node.parents)
    return order[::-1]


def pull_back(seeds: list[tuple[Node, Any]], also: Iterable[Node] = ()) -> dict[Node, Any]:
    """The gradient of each leaf that the seeds reach, and of the nodes in `also`."""
    flowing: dict[Node, Cotangent] = {}

    def send(node: Node, cotangent: Cotangent) -> None:
        flowing[node] = flowing[node].plus(cotangent) if node in flowing else cotangent

    for node, seed in seeds:
        send(node, Cotangent(seed))
    gradients, wanted = {}, set(also)
    for node in _in_reverse([node for node, _ in seeds]):
        cotangent = flowing.pop(node)
        if node.pull is None or node in wanted:
            gradients[node] = cotangent.settled()
        if node.pull is None:
            continue
        if any(memory.writes != writes for memory, writes in node.saved):
            raise GradsightError(
                f"A tensor that {node.name} needs for its gradient was changed in place. Call backward() before that."
            )
        for hook in node.hooks:
            hook((cotangent.value,))
        for parent, part in zip(node.parents, node.pull(cotangent), strict=True):
            send(parent, part)
    return gradients
