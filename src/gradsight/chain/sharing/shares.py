"""The coordinator's handles on shares, and the one operation that it puts off."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import torch

from gradsight.chain.pointer import Hold
from gradsight.chain.sharing import traffic
from gradsight.chain.wire import Ref
from gradsight.errors import GradsightError

if TYPE_CHECKING:
    from gradsight.chain.sharing.group import Group

# A connection carries one request at a time, so two threads with steps on the same workers would block each other.
ONE_STEP = threading.RLock()
_POSTPONED: dict[int, weakref.ref["Shares"]] = {}


class Shares:
    """Handles on one secret's shares, a handle for each party."""

    def __init__(self, group: "Group", shape: torch.Size, holds: list[Hold]) -> None:
        self.group, self.shape, self._holds = group, shape, holds
        self.before_relu: Operand | None = None

    @classmethod
    def relu_of(cls, source: "Operand") -> Self:
        """A ReLU that runs once its result is needed. Max pooling can then go first, and leave it less to compare."""
        shares = cls(source.shares.group, source.shares.shape, [])
        shares.before_relu = source
        _POSTPONED[id(shares)] = weakref.ref(shares, partial(_POSTPONED.pop, id(shares)))
        return shares

    @property
    def holds(self) -> list[Hold]:
        with ONE_STEP:
            if self.before_relu is not None:
                result = self.group.step("relu", [self.before_relu], (Ref(0),), {}, 1)
                self._holds, self.before_relu = result.shares.holds, None
                del _POSTPONED[id(self)]
        return self._holds


class Operand(NamedTuple):
    """Shares, and how to read their integers."""

    shares: Shares
    scale: int = 1
    is_bit: bool = False


def catch_up() -> None:
    """Run what was put off, as must happen before any share is overwritten."""
    for reference in list(_POSTPONED.values()):
        if (shares := reference()) is not None:
            with suppress(GradsightError):  # a lost group reports itself when its result is next used
                _ = shares.holds


@contextmanager
def count_traffic() -> Iterator[traffic.Traffic]:
    """Count the rounds and bytes of everything computed on shares inside the block."""
    catch_up()
    with traffic.counting() as counted:
        yield counted
        catch_up()
