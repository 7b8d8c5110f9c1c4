import copy

import pytest
import torch
from torch import nn

import gradsight.chain as sy
from gradsight import GradsightError
from gradsight.chain.workers.handle import Worker
from tests.mpc.test_secrecy import is_uniform


def test_the_average_is_right(cast):
    updates = torch.randn(len(cast.workers), 3, 4, dtype=torch.float64) * 1000
    pointers = [sy.send(update, worker) for update, worker in zip(updates, cast.workers, strict=True)][::-1]
    weights = torch.arange(1.0, len(updates) + 1, dtype=torch.float64)
    torch.testing.assert_close(sy.secure_average(pointers), updates.mean(0), rtol=0, atol=1e-9)
    expected = torch.tensordot(weights.flip(0) / weights.sum(), updates, 1)
    torch.testing.assert_close(sy.secure_average(pointers, weights.tolist()), expected, rtol=0, atol=1e-9)


def test_modules_lists_and_dicts_keep_their_form(two):
    models = [nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)) for _ in two.workers]
    sent = [sy.send(copy.deepcopy(model), worker) for model, worker in zip(models, two.workers, strict=True)]
    mean = torch.stack([model[0].weight for model in models]).mean(0).detach()
    models[0].load_state_dict(sy.secure_average(sent))
    torch.testing.assert_close(models[0][0].weight.detach(), mean)
    torch.testing.assert_close(sy.secure_average([list(model.parameters()) for model in sent])[0], mean)
    torch.testing.assert_close(sy.secure_average([{"w": model[0].weight} for model in sent])["w"], mean)


def test_every_reply_and_every_partial_sum_is_uniform(two, monkeypatch):
    pointers = [sy.send(torch.zeros(5000), worker) for worker in two.workers]
    replies, original = [], Worker.request

    def request(worker, kind, /, **fields):
        reply = original(worker, kind, **fields)
        if kind == "mpc.average":
            replies.append(reply[0])
        return reply

    monkeypatch.setattr(Worker, "request", request)
    for _ in range(2):
        assert not sy.secure_average(pointers).any()
    a, b, c, *again = replies
    assert all(is_uniform(seen.numpy()) for seen in (a, b, c, a + b, b + c, a + c, *(a - later for later in again)))


def hospitals(policy):
    data = [sy.tag(torch.full([2], value), "#x") for value in (1.0, 3.0)]
    workers = [sy.VirtualWorker(id=name, private=[x], policy=policy) for name, x in zip("ab", data, strict=True)]
    return [worker.search("#x")[0] * 2 for worker in workers]


def test_private_updates_are_averaged_but_cannot_be_fetched():
    updates = hospitals(sy.Policy(share_with=["a", "b"], reveal="averages"))
    assert sy.secure_average(updates).tolist() == [4, 4]
    with pytest.raises(GradsightError, match="private"):
        sy.get(updates[0])


@pytest.mark.parametrize("policy", [sy.Policy(share_with=["a", "b"]), sy.Policy(share_with=["a"], reveal="averages")])
def test_the_owner_must_agree(policy):
    with pytest.raises(GradsightError, match="private data"):
        sy.secure_average(hospitals(policy))


def test_bad_updates_are_refused(two):
    alice, bob = two.parties
    good, other = sy.send(torch.ones(2), alice), sy.send(torch.ones(2), bob)
    for updates, weights, message in [
        ([], None, "two or more"),
        ([good], None, "two or more"),
        ([good, good], None, "two or more"),
        ([good, torch.ones(2)], None, "pointer"),
        ([[good, other], [good, other]], None, "several workers"),
        ([good, sy.send(torch.ones(3), bob)], None, "shapes"),
        ([good, other], [1, 0], "positive"),
        ([good, other / 0], None, "'bob'.*magnitude"),
        ([good, other * float("nan")], None, "'bob'.*NaN"),
    ]:
        with pytest.raises(GradsightError, match=message):
            sy.secure_average(updates, weights)
    assert sy.secure_average([good, other]).tolist() == [1, 1]
