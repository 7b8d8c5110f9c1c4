import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gradsight
import gradsight.chain as sy
from gradsight import GradsightError, ops
from gradsight.rules import EXACT
from tests.chain.programs import PROGRAMS, batch, flat, lenet, mlp, operands

CHAINS = {
    "plain": (lambda x, _: x, lambda x: x),
    "fixed": (lambda x, _: x.fix_prec(), lambda x: x.float_prec()),
    "pointer": (lambda x, worker: x.send(worker), lambda x: x.get()),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize("chain", CHAINS)
def test_gradients_agree_with_pytorch(program, chain):
    (encode, decode), worker, plain = CHAINS[chain], sy.VirtualWorker(), operands(True)
    a, b = (sy.AutogradTensor().on(encode(x, worker)) for x in operands())
    expected = program(*plain)
    weights = torch.randn(expected.shape)
    expected.backward(weights)
    program(a, b).backward(encode(weights, worker))
    assert_close([decode(a.grad), decode(b.grad)], [x.grad for x in plain], atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize(
    "options",
    [{"stride": (2, 3), "padding": 1}, {"dilation": 2, "groups": 2}, {"padding": 4, "stride": 2}, {"padding": "same"}],
)
def test_convolutions(options):
    shapes = (2, 4, 9, 8), (6, 4 // options.get("groups", 1), 3, 3)
    plain = [torch.randn(shape, requires_grad=True) for shape in shapes]
    fixed = [x.fix_prec(requires_grad=True) for x in plain]
    for x, weight in (plain, fixed):
        F.conv2d(x, weight, **options).sin().sum().backward()
    assert_close([x.grad.float_prec() for x in fixed], [x.grad for x in plain], atol=5e-3, rtol=0)


def train(model, x, target, loss, steps):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(x), target).backward()
        optimiser.step()


@pytest.mark.parametrize("build", [mlp, lenet])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.mse_loss])
@pytest.mark.parametrize("shared", [False, True])
def test_training_follows_floats(build, loss, shared):
    model, (x, y) = build(), batch()
    plain, start, target = copy.deepcopy(model), flat(model), y if loss is F.cross_entropy else F.one_hot(y).float()
    bob, alice, dealer = (sy.VirtualWorker(id=name) for name in ("bob", "alice", "dealer"))

    def encode(subject, **options):
        if shared:
            return subject.fix_prec().share(bob, alice, crypto_provider=dealer, **options)
        return subject.fix_prec(**options)

    train(plain, x, target, loss, 3)
    train(encode(model, requires_grad=True), encode(x), encode(target), loss, 3)
    moved, expected = flat((model.get() if shared else model).float_prec()) - start, flat(plain) - start
    assert (moved - expected).norm() < 0.05 * expected.norm()


def test_a_large_mean_does_not_round_its_gradient_away():
    x, weight = torch.ones(200_000, 1).fix_prec(), torch.ones(1, 1).fix_prec(requires_grad=True)
    (x @ weight).mean().backward()
    assert weight.grad.float_prec().item() == 1


def test_surrogate_holds_inside_its_scope_only():
    @gradsight.surrogate(torch.round)
    def clipped(d, y, x):
        return d.clamp(max=2)

    def gradient():
        x = torch.tensor([0.3, 1.6]).fix_prec(requires_grad=True)
        (x.round() * torch.tensor([1.0, 8.0]) / 2).sum().backward()
        return x.grad.float_prec().tolist()

    with clipped:
        assert gradient() == [0.5, 2]
    assert gradient() == [0, 0]


def test_rules_come_from_the_shared_table(monkeypatch):
    monkeypatch.setitem(EXACT.get(ops.tanh).vjps, 0, lambda d, y, x: d * 7)
    x = sy.AutogradTensor().on(torch.zeros(1))
    x.tanh().backward()
    assert x.grad.item() == 7


def test_accumulation_no_grad_and_inner_gradients():
    x = torch.tensor([3.0]).fix_prec().requires_grad_()
    y = x * x
    assert torch.autograd.grad(y * y, y)[0].float_prec() == 18 and x.grad is None
    y.backward()
    (x * x.detach()).backward()
    assert x.grad.float_prec() == 9
    with torch.no_grad():
        assert not (x * x).requires_grad


def test_local_autograd(bob):
    x = torch.tensor([0.3], requires_grad=True).send(bob, local_autograd=True)
    x.asin().backward()
    assert_close(x.grad.get(), torch.tensor([0.91**-0.5]))


def test_what_would_give_a_wrong_gradient_raises():
    x = torch.ones(2, 2).fix_prec(requires_grad=True)
    with pytest.raises(GradsightError, match="no derivative for lgamma"):
        x.lgamma()
    with pytest.raises(GradsightError, match="in place"):
        x.add_(1)
    with pytest.raises(GradsightError, match="PyTorch tracks"):
        x * torch.ones(2, requires_grad=True)
    y = x * 1
    y[0].mul_(2)
    with pytest.raises(GradsightError, match="shares memory"):
        y.sum()
    square = x * x
    x.data.add_(1)
    with pytest.raises(GradsightError, match="changed in place"):
        square.backward()
