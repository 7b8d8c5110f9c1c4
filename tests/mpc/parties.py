"""Runs a protocol among threads, and records all that each party receives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from gradsight.mpc import OPERATIONS, Dealer, Mailbox, Party, Secret, Stream, split

UNIT = 1 << 16
MEMORY = 1 << 30


class Recording:
    def __init__(self, rank, mailboxes, dealer):
        self.rank, self.mailboxes, self.dealer = rank, mailboxes, dealer
        self.received, self.orders = [], []

    def send(self, rank, words):
        self.mailboxes[rank].post(0, self.rank, words.copy())

    def receive(self, rank):
        self.received.append(self.mailboxes[self.rank].take(0, rank, timeout=120))
        return self.received[-1].copy()

    def ask_dealer(self, recipe, sizes):
        self.orders.append((recipe, sizes))
        dealt = self.dealer.deal(0, recipe, sizes)
        self.received += [words.copy() for words in dealt]
        return dealt


def shares_of(integers, count):
    integers = np.asarray(integers, np.int64)
    keys, last = split(integers, count)
    return [Stream(key).draw(integers.shape) for key in keys] + [last]


def among(count, protocol, *inputs, unit=UNIT):
    """Each party's result of ``protocol(party, *shares)``, and the parties."""
    dealer, mailboxes = Dealer(count, MEMORY), [Mailbox(MEMORY) for _ in range(count)]
    parties = [Party(i, count, dealer.keys[i], 0, Recording(i, mailboxes, dealer), unit, MEMORY) for i in range(count)]
    shares = [shares_of(integers, count) for integers in inputs]

    def play(party):
        try:
            return protocol(party, *(parts[party.rank] for parts in shares))
        except Exception as error:
            for mailbox in mailboxes:
                mailbox.end(0, repr(error))
            raise

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(play, parties)), parties


def opened(shares):
    return np.sum(shares, axis=0, dtype=np.int64)


def on_grid(x, unit=UNIT):
    return (torch.as_tensor(x, dtype=torch.float64) * unit).round() / unit


def run(name, *reals, count=2, unit=UNIT, public=(), **options):
    """An operation on shared real tensors, then on `public` arguments. Returns float64 results, and the parties."""

    def protocol(party, *shares):
        result = OPERATIONS[name](*(Secret(party, torch.from_numpy(s), unit) for s in shares), *public, **options)
        return result if isinstance(result, tuple) else (result,)

    results, parties = among(count, protocol, *((x.double() * unit).round().long().numpy() for x in reals), unit=unit)
    values = [sum(part.share for part in parts).double() / parts[0].scale for parts in zip(*results, strict=True)]
    return (values[0] if len(values) == 1 else values), parties


def compute(name, *reals, **options):
    return run(name, *reals, **options)[0]
