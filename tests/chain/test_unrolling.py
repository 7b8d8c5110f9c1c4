"""What optimisers and initialisers do to a chain is what they do to a plain tensor."""

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import gradsight.chain as sy


def trained(make, encode, decode):
    torch.manual_seed(0)
    model, x = encode(nn.Linear(3, 2)), encode(torch.randn(5, 3))
    optimiser = make(model.parameters())
    for _ in range(2):
        optimiser.zero_grad(set_to_none=False)
        model(x).square().mean().backward()
        optimiser.step()
    return decode(model).state_dict()


def same(subject):
    return subject


@pytest.mark.parametrize(
    "kind, options",
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.AdamW, {"amsgrad": True, "maximize": True}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.Adamax, {}),
        (optim.NAdam, {}),
    ],
)
def test_foreach_optimisers_on_a_worker(kind, options):
    def make(parameters):
        return kind(parameters, lr=0.1, weight_decay=0.1, foreach=True, **options)

    bob = sy.VirtualWorker()
    assert_close(trained(make, lambda x: x.send(bob), sy.get), trained(make, same, same))


def test_foreach_sgd_in_fixed_point():
    def make(parameters):
        return optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=True)

    fixed = trained(make, lambda x: x.fix_prec(requires_grad=True), sy.float_prec)
    assert_close(fixed, trained(make, same, same), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "initialise", [nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_, lambda x: nn.init.constant_(x, 0.3)]
)
def test_initialisers_follow_the_seed(initialise):
    bob, alice = sy.VirtualWorker(), sy.VirtualWorker()
    for encode, decode in [
        (lambda x: x.requires_grad_().send(bob), sy.get),
        (lambda x: x.send(bob, alice), lambda x: x.get()[1]),
        (lambda x: x.fix_prec(requires_grad=True), sy.float_prec),
        (lambda x: x.fix_prec().share(bob, alice), lambda x: x.get().float_prec()),
    ]:
        chain = encode(torch.zeros(2, 3))
        torch.manual_seed(1)
        assert initialise(chain) is chain
        torch.manual_seed(1)
        assert_close(decode(chain), initialise(torch.zeros(2, 3)), atol=1e-4, rtol=0)
