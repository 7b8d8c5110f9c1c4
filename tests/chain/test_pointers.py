"""Each test runs on virtual workers and on real ones."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradsight.chain as sy
from gradsight import GradsightError
from tests.chain.conftest import eventually
from tests.chain.programs import PROGRAMS, batch, flat, lenet, mlp, operands


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_send_and_get(bob):
    x = torch.tensor([[1, 2, 3]])
    pointer = x.send(bob)
    assert bob._objects[x.id].tolist() == [[1, 2, 3]]
    assert (pointer.location, pointer.id_at_location, pointer.shape, pointer.dtype) == (bob, x.id, (1, 3), torch.int64)
    assert ((pointer / 2).dtype, pointer.T.shape) == (torch.float32, (3, 1))
    pointer.add_(1)
    back = pointer.get()
    assert type(back) is torch.Tensor and back.id == x.id and back.tolist() == [[2, 3, 4]]
    assert x.tolist() == [[1, 2, 3]] and bob._objects == {}
    with pytest.raises(GradsightError, match="taken back from worker 'bob'"):
        pointer + 1


def test_operations_and_gradients_run_there(bob):
    for name, program in PROGRAMS.items():
        plain, (a, b) = operands(True), (x.send(bob) for x in operands(True))
        result, expected = program(a, b), program(*plain)
        assert a.grad is None
        result.sum().backward()
        expected.sum().backward()
        assert_close([result.get(), a.grad.get(), b.get().grad], [expected, plain[0].grad, plain[1].grad], msg=name)


def test_results_that_depend_on_values(bob):
    plain = torch.tensor([3, 0, 3, 1])
    x = plain.send(bob)
    for program in (
        torch.nonzero,
        torch.unique,
        F.one_hot,
        lambda x: x[x > 0],
        lambda x: x[x[3]],
        lambda x: x.sort()[1],
    ):
        assert_close(program(x).get(), program(plain))
    assert torch.equal(x, x)


def test_grad_mode_and_autograd_functions(bob):
    x = torch.tensor([1.0, 2.0]).send(bob).requires_grad_()
    with torch.no_grad():
        assert not (x * 2).requires_grad
    assert torch.autograd.grad((x**3).sum(), x)[0].get().tolist() == [3, 12]


def test_chain_comes_back_intact(bob):
    log = []
    x = sy.LoggingTensor(log).on(torch.tensor([1.5]).fix_prec(base=10, precision_fractional=3))
    back = (x.send(bob) * 2).get()
    assert repr(back) == "Wrapper>LoggingTensor>FixedPrecisionTensor>tensor([3000])" and back.records is log
    over = sy.LoggingTensor().on(torch.ones(1).send(bob))
    assert over.location == bob and repr((over + over).get()) == "Wrapper>LoggingTensor>tensor([2.])"


def test_fixed_point_on_a_worker(bob):
    x = torch.tensor([5.0]).send(bob).fix_prec()
    assert (x + 5).float_prec().get().tolist() == (x * 2).get().float_prec().tolist() == [10]
    with pytest.raises(GradsightError, match="overflow"):
        x**40


def test_last_reference_frees_at_once(bob, no_collector):
    for dress in (lambda p: p, sy.LoggingTensor([]).on, sy.AutogradTensor().on, nn.Parameter):
        x = dress(torch.ones(2).send(bob))
        y = (x * 2).sum()
        assert len(bob._objects) >= 2
        del x, y
        assert len(bob._objects) == 0


def test_an_idle_client_frees_too(cluster, bob):
    torch.ones(2).send(bob)
    assert eventually(lambda: len(cluster.host(bob).store) == 0)


def test_sending_twice_gives_two_independent_copies(bob):
    x = torch.ones(1)
    first, second = x.send(bob), x.send(bob)
    first.add_(1)
    assert first.get().item() == 2 and x.id in bob._objects and second.get().item() == 1


def test_collection_can_be_switched_off(bob):
    x = torch.ones(1)
    assert not x.send(bob).disable_gc.gc
    assert sy.PointerTensor(bob, x.id).wrap().clone().get().item() == 1
    assert bob.clear_objects() is bob and len(bob._objects) == 0


def test_pointers_to_pointers(bob, alice, no_collector):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    far = x.send(bob).send(alice)
    assert far.location == alice and far.shape == (2,) and x.id in bob._objects
    (far * far).sum().backward()
    near = far.grad.get()
    assert near.location == bob and near.get().tolist() == [2, 4]
    assert (far + 1).send(bob).get().get().get().tolist() == [2, 3]
    del far
    assert eventually(lambda: len(alice._objects) == len(bob._objects) == 0)


def test_move(bob, alice):
    x = sy.LoggingTensor().on(torch.ones(2)).send(bob)
    assert x.move(alice) is x and x.location == alice and x.move(alice) is x
    assert len(bob._objects) == 0 and list(alice._objects) == [x.id_at_location]
    assert repr(x.get()) == "Wrapper>LoggingTensor>tensor([1., 1.])"


def test_in_place_verbs_keep_the_object(bob):
    x = torch.tensor([0.5])
    name = x.id
    assert x.fix_prec_().send_(bob) is x and x.location == bob and x.id == name
    assert x.get_().float_prec_() is x and type(x) is torch.Tensor and x.item() == 0.5 and x.id == name


def test_mixing_is_refused_by_name(bob, alice):
    here = torch.ones(2)
    with pytest.raises(GradsightError, match="'bob' and 'alice'"):
        torch.stack([here.send(bob), here.send(alice)])
    with pytest.raises(GradsightError, match=r"'bob' with a local one \(test_pointers"):
        here + here.send(bob)
    with pytest.raises(GradsightError, match=r"'bob'.*\.get\(\)"):
        bool(here.send(bob).sum())
    with pytest.raises(GradsightError, match="'bob': matmul failed"):
        here.send(bob) @ torch.ones(3).send(bob)


def test_multi_pointer(bob, alice):
    x = torch.tensor([1.0, 2.0], requires_grad=True).send(bob, alice)
    assert isinstance(x.child, sy.MultiPointerTensor) and x.shape == (2,)
    (x * x).sum().backward()
    assert [part.tolist() for part in x.grad.get()] == [[2, 4]] * 2
    assert x.max(0).values.get(sum_results=True).item() == 4
    both = torch.ones(1).send(bob).combine(torch.zeros(1).send(alice))
    assert both.add_(1) is both and [part.item() for part in both.get()] == [2, 1]
    with pytest.raises(GradsightError, match=r"'bob' and 'alice'.*bob"):
        x + torch.ones(2).send(bob)
    del x
    assert len(bob._objects) == len(alice._objects) == 0


def test_tags_and_search(cluster):
    bob = cluster.worker("bob", data=[torch.arange(3).tag("#x", "#train").describe("Counts")])
    mine = torch.ones(2).tag("#x").send(bob)
    assert len(bob.search("#x")) == 2 and bob.search("#none") == []
    (found,) = bob.search(["#x", "#train"])
    assert (found.tags, found.description, found.get().tolist()) == ({"#x", "#train"}, "Counts", [0, 1, 2])
    result = (mine * 2).tag("#result")
    assert bob.search("#result")[0].get().tolist() == result.get().tolist() == [2, 2]
    assert len(bob.search("#train")) == 1


@pytest.mark.parametrize("make", [lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.01), torch.optim.Adam])
def test_one_optimiser_trains_a_model_that_travels(bob, alice, make):
    model = nn.Sequential(nn.BatchNorm2d(1), mlp())
    local, (x, y) = copy.deepcopy(model), batch()
    optimisers = make(model.parameters()), make(local.parameters())
    for worker in (None, bob, alice, alice, None, bob):
        inputs = (x.send(worker), y.send(worker)) if worker else (x, y)
        if worker:
            assert model.send(worker) is model and model.location == worker
        for net, optimiser, (data, target) in zip((model, local), optimisers, (inputs, (x, y)), strict=True):
            optimiser.zero_grad()
            loss = F.cross_entropy(net(data), target)
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimiser.step()
        if worker:
            model.get()
            worker.clear_objects()  # the optimiser's state came home with the model
    assert_close(model.state_dict(), local.state_dict())
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_modules_with_ties_weak_references_and_live_graphs(bob, alice):
    rnn, tied, x = nn.GRU(4, 3), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(5, 2, 4)
    tied[1].weight = tied[0].weight
    watcher = weakref.ref(tied[0].bias)
    for model in (rnn, tied):
        expected = model(x)[0]  # its graph holds the parameters
        assert_close(model.send(bob).to("cpu").copy().move(alice)(x.send(alice))[0].get(), expected)
        assert_close([model.copy().get()(x)[0], model.get()(x)[0]], [expected, expected])
    assert tied[1].weight is tied[0].weight and watcher() is tied[0].bias


def test_a_module_that_cannot_be_sent_stays_whole(cluster):
    bob, model = cluster.worker("bob", limits=sy.Limits(client_bytes=4000)), lenet()
    before = flat(model)
    with pytest.raises(GradsightError, match="memory limit"):
        model.send(bob)
    assert torch.equal(flat(model), before) and len(bob._objects) == 0


def test_federated_loader(bob, alice):
    data = torch.utils.data.TensorDataset(torch.arange(11.0), torch.arange(11))
    federated = data.federate((bob, alice))
    assert (federated.workers, len(federated), federated["alice"].location) == (["bob", "alice"], 11, alice)
    loader = sy.FederatedDataLoader(federated, batch_size=4, shuffle=True, interleave=True)
    batches = [(x.location.id, x.get(), y.get()) for x, y in loader]
    assert [name for name, *_ in batches] == ["bob", "alice"] * 2 and len(loader) == 4
    assert all(torch.equal(x.long(), y) for _, x, y in batches)
    assert torch.cat([y for *_, y in batches]).sort().values.tolist() == list(range(11))
    assert [len(x) for x, _ in sy.FederatedDataLoader(federated, np.int64(4), drop_last=True)] == [4, 4]
    with pytest.raises(GradsightError, match=r"'bob'.*'alice'"):
        sy.BaseDataset(federated["bob"].data[:2], federated["alice"].targets[:2])


def test_many_operations_leave_the_store_flat(cluster, bob, no_collector):
    x = torch.zeros(8).send(bob)
    account = cluster.host(bob).store.entries()[0].owner
    before = account.used
    for _ in range(300):
        x = x + 1
    assert len(bob._objects) == 1 and account.used == before and x.get()[0] == 300
