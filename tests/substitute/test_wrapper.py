import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from gradsight import BPDAWrapper, GradsightError
from gradsight.compat import advertorch
from gradsight.substitute import substitute


def numpy_round(x):
    return torch.as_tensor(np.round(x.numpy()))


def cosine_backward(grad_output, x):
    return grad_output * x.cos()


def gradient(function, *inputs, **kwargs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    found = torch.autograd.grad(function(*inputs, **kwargs).sum(), inputs)
    return found[0] if len(found) == 1 else found


@pytest.fixture
def x():
    return 3 * torch.randn(5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("how", [{}, {"forwardsub": torch.exp}, {"backward": cosine_backward}], ids="".join)
def test_output_has_the_same_bits(how, dtype):
    special = torch.tensor([torch.inf, -torch.inf, -0.0, -0.01, 1e4])
    x = torch.cat([torch.randn(10_000), special]).to(dtype)

    def quantise(x):
        return torch.round(x * 7) / 7

    found = BPDAWrapper(quantise, **how)(x.clone().requires_grad_())
    assert torch.equal(found.detach().view(torch.uint8), quantise(x).view(torch.uint8))


def test_gradient_passes_non_finite_values():
    x = torch.tensor([torch.inf, torch.nan, 1.2])
    assert gradient(BPDAWrapper(torch.round), x).tolist() == [1, 1, 1]
    assert substitute(torch.ones(3), x).tolist() == [1, 1, 1]


def test_which_gradient_wins(x):
    assert_close(gradient(BPDAWrapper(torch.round), x), torch.ones_like(x))
    assert_close(gradient(BPDAWrapper(torch.square), x), torch.ones_like(x))
    assert_close(gradient(BPDAWrapper(torch.round, backward=cosine_backward), x), x.cos())
    assert_close(gradient(BPDAWrapper(torch.round, torch.exp, cosine_backward), x), x.exp())


def test_backward_may_be_nonlinear_or_use_numpy(x):
    clipped = BPDAWrapper(torch.round, backward=lambda g, x: torch.from_numpy(g.numpy().clip(-1, 1) * x.numpy()))
    assert_close(gradient(lambda x: 5 * clipped(x), x), x)


def by_autograd(function):
    return lambda x: torch.autograd.functional.hessian(function, x)


SECOND_DERIVATIVES = {
    "autograd": by_autograd,
    "reverse-reverse": lambda f: jacrev(jacrev(f)),
    "forward-reverse": torch.func.hessian,
    "reverse-forward": lambda f: jacrev(jacfwd(f)),
    "forward-forward": lambda f: jacfwd(jacfwd(f)),
    "batched": lambda f: lambda x: vmap(torch.func.hessian(f))(torch.stack([x + 1, x]))[1],
}


@pytest.mark.parametrize("second", SECOND_DERIVATIVES)
@pytest.mark.parametrize("forward", [torch.round, numpy_round])
@pytest.mark.parametrize("how", ["identity", "forwardsub", "backward"])
def test_second_derivatives_follow_the_chain_rule(x, how, forward, second):
    given = {"forwardsub": {"forwardsub": torch.sin}, "backward": {"backward": cosine_backward}}.get(how, {})
    wrapper = BPDAWrapper(forward, **given)
    slope, curvature = (x.cos(), -x.sin()) if given else (1, 0)
    expected = 6 * x.round() * slope**2 + 3 * x.round() ** 2 * curvature
    assert_close(SECOND_DERIVATIVES[second](lambda x: (wrapper(x) ** 3).sum())(x), torch.diag(expected))


def test_forward_mode_transposes_a_backward_that_mixes(x):
    matrix = torch.randn(5, 2, dtype=x.dtype)
    wrapper = BPDAWrapper(lambda x: (x @ matrix).round(), backward=lambda g, x: g @ matrix.T)
    assert_close(jacfwd(wrapper)(x), matrix.T)
    assert_close(jacfwd(vmap(wrapper))(x[None])[0, :, 0], matrix.T)


def test_a_nesting_that_would_lose_a_term_is_refused(x):
    wrapper = BPDAWrapper(torch.round, backward=cosine_backward)
    with pytest.raises(GradsightError, match="forwardsub"):
        jacfwd(jacfwd(vmap(wrapper)))(x)
    third = jacfwd(jacfwd(jacfwd(BPDAWrapper(numpy_round, torch.sin))))(x[0])
    assert_close(third, -x[0].cos())


def test_numpy_forward_under_vmap_sees_one_example(x):
    wrapper = BPDAWrapper(lambda x: x.numpy() - x.numpy().max())
    rows = torch.stack([x, 2 * x])
    assert_close(vmap(wrapper)(rows), rows - rows.amax(1, keepdim=True))
    assert_close(vmap(wrapper, 1, 1)(rows), rows - rows.amax(0))


def test_several_inputs_outputs_and_keywords(x):
    def hard(a, b, *, scale):
        return {"sum": (scale * (a + b)).round(), "place": a.argmax(), "product": (a * b).round()}

    def soft(a, b, *, scale):
        return {"product": a * b, "sum": scale * (a + b)}

    def backward(gradients, a, b, *, scale):
        return scale * gradients[0] + b * gradients[1], scale * gradients[0] + a * gradients[1]

    for wrapper in (BPDAWrapper(hard, soft), BPDAWrapper(hard, backward=backward)):
        assert_close(wrapper(x, x + 1, scale=3), hard(x, x + 1, scale=3))

        def loss(a, b, wrapper=wrapper):
            outputs = wrapper(a, b=b, scale=3)
            return outputs["sum"] + 2 * outputs["product"]

        assert_close(gradient(loss, x, x + 1), (3 + 2 * (x + 1), 3 + 2 * x))


def test_backward_need_not_take_the_settings(x):
    wrapper = BPDAWrapper(lambda x, digits: x.round(decimals=digits), backward=cosine_backward)
    assert_close(gradient(lambda x: wrapper(x, 1) + wrapper(x, digits=2), x), 2 * x.cos())


def test_identity_pairs_outputs_with_inputs(x):
    both = BPDAWrapper(lambda a, b: (a.round(), b.round()))
    assert_close(gradient(lambda a, b: 2 * both(a, b)[0][:2] + 3 * both(a, b)[1], x, x[:2])[1], x[:2] * 0 + 3)
    merged = BPDAWrapper(lambda a, b: (a + b).round())
    assert_close(gradient(merged, x, x), (torch.ones_like(x),) * 2)
    assert_close(gradient(lambda a: merged(a, torch.tensor(0.5)), x), torch.ones_like(x))


@pytest.mark.parametrize("reshape", [lambda x: x[::2], lambda x: x.expand(2, 5), lambda x: x.sum()])
def test_identity_across_a_change_of_shape_names_the_remedy(x, reshape):
    assert_close(BPDAWrapper(reshape)(x), reshape(x))
    for differentiate in (lambda f: gradient(f, x), lambda f: jacfwd(f)(x)):
        with pytest.raises(GradsightError, match=r"\(5,\).*identity.*forwardsub"):
            differentiate(BPDAWrapper(reshape))


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (BPDAWrapper(torch.round, forwardsub=torch.sum), "same shapes"),
        (BPDAWrapper(torch.round, backward=lambda g, x: g[:2]), "shaped like each input"),
        (BPDAWrapper(torch.round, backward=lambda g, x: None), "shaped like each input"),
        (BPDAWrapper(torch.Tensor.long), "no floating-point"),
    ],
)
def test_misfits_are_named(x, wrapper, message):
    with pytest.raises(GradsightError, match=message):
        gradient(wrapper, x)


def test_forward_may_overwrite_its_input_and_runs_once(x):
    calls = []

    def in_place(x):
        calls.append(1)
        return x.round_()

    before = x.clone()
    assert_close(gradient(lambda x: BPDAWrapper(in_place, torch.sin_)(x).relu_(), x), x.cos() * (x.round() > 0))
    assert torch.equal(x, before) and len(calls) == 1


class Gain(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.gain, self.inner = nn.Parameter(torch.tensor(2.0)), inner

    def forward(self, x):
        return self.gain * self.inner(x)


def test_parameters_are_visible_and_trainable(x):
    alone = BPDAWrapper(Gain(torch.round)).double()
    alone(x).sum().backward()
    assert_close([p.grad for p in alone.parameters()], [x.round().sum()])

    hard, soft = Gain(torch.round), Gain(torch.sin)
    soft.gain = hard.gain
    shared = BPDAWrapper(hard, soft).double()
    shared(x).sum().backward()
    assert list(shared.state_dict()) == ["function.gain", "forwardsub.gain"]
    assert_close(hard.gain.grad, x.sin().sum())
    assert not shared.eval().function.training


@pytest.mark.parametrize(
    "hard", [lambda soft: nn.Sequential(soft, BPDAWrapper(numpy_round)), lambda soft: lambda x: numpy_round(soft(x))]
)
def test_numpy_after_parameters(x, hard):
    soft = Gain(torch.sin).double()
    wrapper = BPDAWrapper(hard(soft), soft)
    found = grad(lambda weights: functional_call(wrapper, weights, x).sum())(dict(wrapper.named_parameters()))
    assert_close(list(found.values()), [x.sin().sum()])
    assert_close(gradient(BPDAWrapper(hard(soft)), x), torch.ones_like(x))


def test_a_parameter_gradient_that_torch_func_would_lose_is_refused(x):
    wrapper = BPDAWrapper(Gain(numpy_round))
    with pytest.raises(GradsightError, match="forwardsub"):
        grad(lambda weights: functional_call(wrapper, weights, x).sum())(dict(wrapper.named_parameters()))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_independent(x, clone):
    original = BPDAWrapper(Gain(numpy_round), backward=cosine_backward)
    copied = clone(original)
    nn.init.ones_(copied.function.gain)
    assert_close((original(x), copied(x)), (2 * x.round(), x.round()))
    assert_close(gradient(copied, x), x.cos())


def test_compiles(x):
    compiled = torch.compile(BPDAWrapper(torch.round, torch.sin), backend="aot_eager")
    assert_close((compiled(x), gradient(compiled, x)), (x.round(), x.cos()))


def test_advertorch_release_passes_tuples_and_lets_backward_win(x):
    def backward(inputs, grad_outputs):
        (a, b), (g,) = inputs, grad_outputs
        return g * b, g * a

    wrapper = advertorch.BPDAWrapper(lambda a, b: (a * b).round(), forwardsub=torch.add, backward=backward)
    assert_close(gradient(wrapper, x, x + 1), (x + 1, x))
    single = advertorch.BPDAWrapper(torch.round, backward=lambda inputs, grads: grads[0] * inputs[0])
    assert_close(gradient(single, x), x)
    assert_close(gradient(advertorch.BPDAWrapper(torch.round, torch.sin), x), x.cos())


def test_numpy_scalars_become_tensors():
    assert gradient(BPDAWrapper(lambda x: np.round(x.numpy())), torch.tensor(0.3)) == 1
    median = BPDAWrapper(lambda x: np.median(x.numpy()), forwardsub=torch.mean)
    x = torch.tensor([1.0, 2.0, 4.0, 9.0])
    assert_close([median(x), gradient(median, x)], [torch.tensor(3.0), torch.full([4], 0.25)])
