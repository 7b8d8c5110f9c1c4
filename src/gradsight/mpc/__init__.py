"""Protocols on additive shares modulo 2^64, for semi-honest parties and a dealer. Knows nothing of chains or sockets."""

from gradsight.mpc.dealer import Dealer
from gradsight.mpc.mailbox import Mailbox, StepAbandoned
from gradsight.mpc.operations import OPERATIONS
from gradsight.mpc.party import Network, Party
from gradsight.mpc.randomness import Stream, Words, split
from gradsight.mpc.ranges import EXP_CEILING, LARGEST_UNIT, Ranges
from gradsight.mpc.secret import Secret, align, join

__all__ = [
    "EXP_CEILING",
    "LARGEST_UNIT",
    "OPERATIONS",
    "Dealer",
    "Mailbox",
    "Network",
    "Party",
    "Ranges",
    "Secret",
    "StepAbandoned",
    "Stream",
    "Words",
    "align",
    "join",
    "split",
]
