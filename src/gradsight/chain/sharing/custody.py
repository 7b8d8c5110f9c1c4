"""On a worker: how shares come in, are kept and go out, and what the owners of private data allow of that."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsight.chain.fixed import FixedPrecisionTensor
from gradsight.chain.link import SEE_THROUGH, bottom, links_of
from gradsight.chain.sharing.seat import SEATS, Seat
from gradsight.chain.workers.host import Host, handler
from gradsight.chain.workers.store import PUBLIC, Entry, Session
from gradsight.errors import GradsightError
from gradsight.mpc import Stream, check_memory, split

Parcel = Tensor | tuple[bytes, torch.Size]  # a share, or the key and shape that it is drawn from
# A share of private data carries marks "<what its owner lets be opened>:<owner>", as all that derives from it does.
_MAY_OPEN = "results:"


@dataclass(frozen=True, eq=False)
class Share:
    """This party's part of one secret. It is no tensor, so the ordinary messages cannot fetch or touch it."""

    words: Tensor
    group: str


def parcels(integers: Tensor, parties: int) -> list[Parcel]:
    keys, last = split(integers.detach().cpu().long().numpy(), parties)
    return [*((key, integers.shape) for key in keys), torch.from_numpy(last)]


def _unpack(host: Host, parcel: Parcel) -> Tensor:
    if isinstance(parcel, Tensor):
        return parcel.long()
    key, shape = parcel
    check_memory(shape.numel(), host.limits.result_bytes)
    return torch.from_numpy(Stream(key).draw(shape))


def keep(host: Host, session: Session, seat: Seat, words: Tensor, marks: frozenset[str]) -> int:
    host.store.track(words, session, marks)
    return host.store.add(Share(words, seat.group), session).key


def _share_entry(host: Host, session: Session, key: int) -> Entry:
    entry = host.store.entry(key, session)
    if not isinstance(entry.value, Share):
        raise GradsightError("this object is no share.")
    return entry


def held(host: Host, session: Session, seat: Seat, key: int) -> tuple[Tensor, frozenset[str]]:
    """A stored share and its marks."""
    share = _share_entry(host, session, key).value
    marks = host.store.sources(share.words)
    if marks and share.group != seat.group:
        raise GradsightError("shares of private data stay with the parties and the dealer that they were made for.")
    return share.words, marks


def local_values(host: Host, session: Session, key: int, members: list[str]) -> tuple[Tensor, bool]:
    """A copy of what a pointer's chain ends in, if it may be shared among `members`, and whether it is private."""
    entry = host.store.entry(key, session)
    links = [link for link in links_of(entry.value) if link.rank < SEE_THROUGH]
    if not isinstance(bottom(entry.value), Tensor) or not all(type(link) is FixedPrecisionTensor for link in links):
        raise GradsightError("only a plain or fixed-point tensor that lies on the worker itself can be shared.")
    with (entry.owner or session.account).lock:  # or another connection could write private values in between
        sources = host.store.sources(entry.value)
        host.authorize(session, entry.value, "share", members, sources)
        return bottom(entry.value).detach().clone(), bool(sources)


@handler("mpc.put")
def put(host: Host, session: Session, *, group: str, parcel: Parcel) -> int:
    return keep(host, session, SEATS.formed_by(host, session, group), _unpack(host, parcel), PUBLIC)


@handler("mpc.scatter")
def scatter(
    host: Host, session: Session, *, group: str, key: int, parties: list[dict[str, Any]], members: list[str]
) -> None:
    """Share a tensor that lies here. The shares go straight to the parties, past the client that asks."""
    if [address["id"] for address in parties] != members[: len(parties)] or len(parties) < 2:
        raise GradsightError("the addresses are not those of the parties.")
    integers, private = local_values(host, session, key, members)
    if integers.is_floating_point() or integers.is_complex():
        raise GradsightError("only integers can be shared. Write pointer.fix_prec().share(...).")
    marks = [f"{host.policy.reveal}:{host.id}"] if private else []
    for address, parcel in zip(parties, parcels(integers, len(parties)), strict=True):
        fields = {"group": group, "parcel": parcel, "marks": marks, "members": members, "parties": len(parties)}
        if address["id"] == host.id:
            _accept(host, host.id, **fields)  # type: ignore[arg-type]
        else:
            host.peer(address).request("mpc.deliver", **fields)


def _accept(
    host: Host, owner: str, *, group: str, parcel: Parcel, marks: list[str], members: list[str], parties: int
) -> None:
    seat = SEATS.find(host, group)
    if members != seat.members or parties != len(seat.names):
        raise GradsightError("this group is not the one that the data's owner agreed to.")
    seat.delivery = owner, parcel, frozenset(marks)


@handler("mpc.deliver")
def deliver(host: Host, session: Session, **fields: Any) -> None:
    _accept(host, session.identity, **fields)


@handler("mpc.collect")
def collect(host: Host, session: Session, *, group: str, owner: str) -> int:
    seat = SEATS.formed_by(host, session, group)
    delivery, seat.delivery = seat.delivery, None
    if delivery is None or delivery[0] != owner:
        raise GradsightError(f"no share has come from {owner!r:.60}.")
    return keep(host, session, seat, _unpack(host, delivery[1]), delivery[2])


@handler("mpc.hold")
def hold(host: Host, session: Session, *, key: int) -> torch.Size:
    """One more handle on a share."""
    entry = _share_entry(host, session, key)
    host.store.hold(entry, session)
    return entry.value.words.shape


@handler("mpc.open")
def open_(host: Host, session: Session, *, group: str, key: int) -> Tensor:
    with session.account.lock:
        words, marks = held(host, session, SEATS.formed_by(host, session, group), key)
        if owners := sorted(mark.partition(":")[2] for mark in marks if not mark.startswith(_MAY_OPEN)):
            raise GradsightError(
                f"this derives from private data of {', '.join(map(repr, owners))}, whose policy does not let results "
                "be opened. The owner allows it with --reveal results."
            )
        return words.clone()
