"""Stand-in rules that a user chooses. A surrogate is no derivative, so it holds only inside its scope."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

from gradsight import ops
from gradsight.errors import GradsightError
from gradsight.rules.table import Formula, Rule

_ACTIVE: ContextVar[tuple[Rule, ...]] = ContextVar("surrogates", default=())


class Surrogate:
    """A stand-in rule. It applies inside ``with`` and nowhere else."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def __enter__(self) -> Self:
        _ACTIVE.set((*_ACTIVE.get(), self.rule))
        return self

    def __exit__(self, *exception: object) -> None:
        _ACTIVE.set(_ACTIVE.get()[:-1])


def surrogate(operation: Callable[..., object] | str) -> Callable[[Formula], Surrogate]:
    """Make ``formula(d, y, x)`` the stand-in derivative of an elementwise operation, in every library's spelling.

    ``d`` is the incoming gradient, ``x`` the operation's input and ``y`` its output::

        @gradsight.surrogate(torch.round)
        def straight_through(d, y, x):
            return d

        with straight_through:
            ...
    """
    name = operation if isinstance(operation, str) else getattr(operation, "__name__", repr(operation))
    op = ops.named(name)
    if op is None or ops.Trait.ELEMENTWISE not in op.traits:
        raise GradsightError(
            f"{name!r} is no elementwise operation that gradsight knows. Name the operation inside it, such as "
            "torch.round or torch.sign, or wrap the whole function in BPDAWrapper."
        )
    return lambda formula: Surrogate(Rule(op, {0: formula}, {0: formula}))


def active_surrogate(op: ops.Op | None) -> Rule | None:
    """The innermost surrogate in scope for `op`."""
    return next((rule for rule in reversed(_ACTIVE.get()) if rule.op is op), None)


def active_surrogates() -> tuple[Rule, ...]:
    """Every surrogate in scope. Whatever caches derived code keys on this."""
    return _ACTIVE.get()
