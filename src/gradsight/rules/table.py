"""The table of exact rules."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gradsight.ops import Array, Op

Formula = Callable[..., Array]


@dataclass(frozen=True)
class Rule:
    """`vjp(d, y, x)` pulls the cotangent `d` of `y = op(x)` back; `jvp(d, y, x)` pushes the tangent `d` of `x` on."""

    op: Op
    vjp: Formula
    jvp: Formula

    def __str__(self) -> str:
        return self.op.name


class RuleTable:
    def __init__(self) -> None:
        self._rules: dict[Op, Rule] = {}

    def elementwise(self, op: Op) -> Callable[[Formula], Formula]:
        """Register one formula for both directions: an elementwise Jacobian is its own transpose."""

        def register(formula: Formula) -> Formula:
            self._rules[op] = Rule(op, formula, formula)
            return formula

        return register

    def get(self, op: Op) -> Rule | None:
        return self._rules.get(op)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules.values())


EXACT = RuleTable()
