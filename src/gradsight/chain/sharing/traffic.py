"""Counting what computing on shares costs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Traffic:
    """Rounds among the parties, and the bytes of all tensors sent. Framing and TLS are not counted."""

    rounds: int = 0
    party_bytes: int = 0  # from party to party
    dealer_bytes: int = 0  # from the dealer
    io_bytes: int = 0  # inputs, plain operands and opened results

    @property
    def bytes(self) -> int:
        return self.party_bytes + self.dealer_bytes + self.io_bytes


_COUNTING: ContextVar[tuple[Traffic, ...]] = ContextVar("traffic", default=())


@contextmanager
def counting() -> Iterator[Traffic]:
    traffic = Traffic()
    token = _COUNTING.set((*_COUNTING.get(), traffic))
    try:
        yield traffic
    finally:
        _COUNTING.reset(token)


def is_counted() -> bool:
    return bool(_COUNTING.get())


def count(rounds: int = 0, party_bytes: int = 0, dealer_bytes: int = 0, io_bytes: int = 0) -> None:
    for traffic in _COUNTING.get():
        traffic.rounds += rounds
        traffic.party_bytes += party_bytes
        traffic.dealer_bytes += dealer_bytes
        traffic.io_bytes += io_bytes
