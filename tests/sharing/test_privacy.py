"""Who sees what: the coordinator, the dealer, and the policies of those who own private data."""

import pytest
import torch
import torch.nn.functional as F

import gradsight.chain as sy
from gradsight import GradsightError
from gradsight.chain.workers.handle import Worker
from gradsight.chain.workers.host import Host
from gradsight.intercept import tensors_in
from tests.mpc.test_secrecy import is_uniform
from tests.sharing.conftest import NAMES, Cast, reveal, served

DATA = torch.tensor([[1.5, -2.0], [0.25, 4.0]])
EVERYONE = sy.Policy(share_with=NAMES, reveal="results")


def owner(name, policy):
    host = Host(name, policy)
    host.add_data(DATA, ["#secret"], private=True)
    return host


def shared_by(worker, cast):
    return sy.get(cast.share(worker.search("#secret")[0]))


@pytest.fixture
def messages(monkeypatch):
    """Every request made in this process: who asked whom, its kind, and all that went either way."""
    seen, original = [], Worker.request

    def request(worker, kind, /, **fields):
        reply = original(worker, kind, **fields)
        seen.append((worker.identity, worker.id, kind, fields, reply))
        return reply

    monkeypatch.setattr(Worker, "request", request)
    return seen


@pytest.mark.parametrize("holder", ["alice", "carol"])
def test_the_coordinator_sees_no_share_until_it_is_given_the_output(certs, messages, holder):
    with served(certs, [owner(name, EVERYONE) for name in NAMES]) as workers:
        alice, bob, _, dealer = workers
        x = shared_by(workers[NAMES.index(holder)], Cast(alice, bob, dealer))
        result = F.softmax((x @ x).relu() / 10, dim=1)
        ours = [message[3:] for message in messages if message[0] == "me"]
        assert not list(tensors_in(ours, (torch.Tensor, bytes)))
        routes = {message[:2] for message in messages if message[2] == "mpc.post"}
        assert routes == {("alice", "bob"), ("bob", "alice")}
        to_dealer = [message[3] for message in messages if message[1] == "dealer"]
        assert not list(tensors_in(to_dealer, (torch.Tensor, bytes, float)))
        assert "mpc.open" not in {message[2] for message in messages}
        torch.testing.assert_close(reveal(result), F.softmax((DATA @ DATA).relu() / 10, dim=1), rtol=0, atol=1e-4)


def test_stored_shares_are_uniform_fresh_and_sealed(two):
    tensors = []
    for _ in range(2):
        torch.manual_seed(0)
        tensors.append(two.share(torch.zeros(5000)))
    for party in two.parties:
        first, second = (share.words for share in party._objects.values())
        assert is_uniform(first.numpy())
        assert not (first == second).any()
    hold = tensors[0].child.child.shares.holds[0]
    with pytest.raises(GradsightError, match="sealed"):
        hold.worker.request("fetch", key=hold.key)


def test_no_opening_happens_in_training(two, messages):
    model = two.share(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU()), requires_grad=True)
    F.cross_entropy(model(two.share(torch.randn(5, 3))), two.share(torch.arange(5) % 4)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).step()
    assert {kind for _, _, kind, *_ in messages} >= {"mpc.step"}
    assert not list(tensors_in([reply for *_, reply in messages]))


def test_the_dealer_gives_keys_and_masks_only_to_the_parties(two):
    group = two.share(DATA).child.child.shares.group._name
    with pytest.raises(GradsightError, match="no party"):
        two.dealer.request("mpc.key", group=group)
    with pytest.raises(GradsightError, match="not the party"):
        two.dealer.request("mpc.order", group=group, step=9, recipe="truncation", sizes=(4, 4))


def test_a_party_never_repeats_a_step(two, messages):
    x = two.share(DATA)
    _ = x * x
    fields = next(fields for _, name, kind, fields, _ in messages if (name, kind) == ("alice", "mpc.step"))
    with pytest.raises(GradsightError, match="never used again"):
        two.parties[0].request("mpc.step", **fields)


def with_policy(policy):
    alice = sy.VirtualWorker(id="alice", private=[sy.tag(DATA.clone(), "#secret")], policy=policy)
    return alice, Cast(alice, sy.VirtualWorker(id="bob"), sy.VirtualWorker(id="dealer"))


@pytest.mark.parametrize("allowed", [(), ("alice", "dealer"), ("alice", "bob")])
def test_private_data_is_shared_only_with_the_parties_and_dealer_that_its_owner_names(allowed):
    alice, cast = with_policy(sy.Policy(share_with=allowed, reveal="results"))
    with pytest.raises(GradsightError, match="policy"):
        shared_by(alice, cast)


@pytest.mark.parametrize("reveal_", ["nothing", "averages"])
def test_nothing_derived_from_private_shares_is_opened_against_the_policy(reveal_):
    alice, cast = with_policy(sy.Policy(share_with=NAMES, reveal=reveal_))
    x, mine = shared_by(alice, cast), cast.share(torch.zeros(2, 2))
    view = mine.view(-1)
    assert not reveal(view).any()
    mine[0] = x[1]
    for derived in (x, (x * 2).sum(), x.relu(), view):
        with pytest.raises(GradsightError, match="private data of 'alice'"):
            reveal(derived)


def test_private_shares_stay_with_their_dealer():
    alice, cast = with_policy(EVERYONE)
    other = Cast(*cast.parties, sy.VirtualWorker(id="mallory")).share(DATA)
    with pytest.raises(GradsightError, match="stay with"):
        other * shared_by(alice, cast)
