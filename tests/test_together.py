"""The parts work together. Each oracle is a closed form, finite differences, or plain PyTorch."""

import copy
import inspect
import os
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsight
import gradsight.chain as sy
from examples import fixed_point_audit, numpy_stage, one_surrogate
from gradsight import operators, source
from gradsight.loading import load_model
from gradsight.robustness import load_result

FEATURES, EPS = 12, 0.06
GENERATED = "generated derivative"


class Staged(nn.Module):
    """Two classes, linear after `stage`."""

    def __init__(self, stage=lambda x: x):
        super().__init__()
        self.stage, self.head = stage, nn.Linear(FEATURES, 2, bias=False)
        weight = torch.linspace(0.5, 1.5, FEATURES) * (-1) ** torch.arange(FEATURES)
        self.head.weight.data = torch.stack([-weight, weight])

    def forward(self, x):
        return self.head(self.stage(x))


def examples(model, count=48):
    x = torch.rand(count, FEATURES, generator=torch.Generator().manual_seed(0))
    return x, model(x).argmax(1)


def corners(model, x, y, eps=EPS):
    """The worst inputs, if the model's stage keeps each feature in order."""
    rise = (model.head.weight[1] - model.head.weight[0]).detach().sign()
    return (x - eps * rise * (2 * y[:, None] - 1)).clamp(0, 1)


def survivors(model, x, y):
    return (model(x).argmax(1) == y).double()


def assert_gradient_is_that_of(twin, result):
    shown = result.exhibit.original.clone().requires_grad_()
    (wanted,) = torch.autograd.grad(F.cross_entropy(twin(shown), result.labels[result.exhibit.rows]), shown)
    found = result.exhibit.repaired_gradient
    torch.testing.assert_close(F.normalize(found), F.normalize(wanted), atol=1e-4, rtol=0)


# One surrogate serves every part.


@gradsight.surrogate(torch.round)
def sloped(d, y, x):
    return d * (1 + x / 4)


def energy(x):
    return (torch.round(4 * x) ** 2).sum(-1)


def numpy_energy(x):
    return np.sum(np.round(4 * x) ** 2)


def by_repair(x):
    (gradient,) = torch.autograd.grad(gradsight.repair(energy, x)(x.requires_grad_()).sum(), x)
    return gradient


def by_autograd_tensor(x):
    fixed = sy.fix_prec(x, requires_grad=True)
    energy(fixed).sum().backward()
    return fixed.grad.float_prec()


def by_as_torch(x):
    (gradient,) = torch.autograd.grad(source.as_torch(numpy_energy)(x.requires_grad_()), x)
    return gradient


NUMPY_DERIVATIVE = source.grad(numpy_energy)
ROUTES = {
    "repair": by_repair,
    "operators": lambda x: operators.batch_jacobian(energy, x)[:, 0],
    "laplacian": lambda x: operators.value_grad_laplacian(energy, x).gradient[:, 0],
    "source for NumPy": lambda x: torch.from_numpy(NUMPY_DERIVATIVE(x.numpy())),
    "source for PyTorch": lambda x: source.vjp(energy)(x, torch.ones(len(x))),
    "as_torch": by_as_torch,
    "AutogradTensor": by_autograd_tensor,
}


@pytest.mark.parametrize("route", ROUTES)
def test_one_surrogate_serves_each_part_and_only_in_its_scope(route):
    x = torch.rand(9, 5, generator=torch.Generator().manual_seed(0))
    straight = 8 * torch.round(4 * x)
    unscoped = straight if route == "repair" else torch.zeros_like(x)
    for scope, wanted in ((nullcontext(), unscoped), (sloped, straight * (1 + x)), (nullcontext(), unscoped)):
        with scope:
            torch.testing.assert_close(ROUTES[route](x.clone()), wanted, atol=2e-3, rtol=1e-4)


def test_a_surrogate_leaves_plain_autograd_alone():
    x = torch.rand(5, requires_grad=True)
    with sloped:
        assert not torch.autograd.grad(energy(x), x)[0].any()


def quantise(x):
    return torch.round(4 * x) / 4


def quantise_in_numpy(x):
    return torch.from_numpy(np.round(4 * x.detach().numpy()) / 4)


@pytest.mark.parametrize("stage", [quantise, quantise_in_numpy])
@pytest.mark.parametrize("scoped", [True, False])
def test_the_surrogate_serves_the_audit_and_only_in_its_scope(stage, scoped):
    model = Staged(stage)
    x, y = examples(model)
    with sloped if scoped else nullcontext():
        result = gradsight.audit(model, x, y, eps=EPS, budget="quick")
    assert result.verdict == "repaired"
    assert torch.equal(result.robust, survivors(model, corners(model, x, y), y))
    assert_gradient_is_that_of(Staged(lambda x: x + x * x / 2 if scoped else x), result)


# A NumPy function as a PyTorch operation.


def relax(u, rate):
    u = u.copy()
    for _ in range(3):
        u[1:-1] += rate * np.tanh(u[2:] - 2 * u[1:-1] + u[:-2])
    return u * u


def test_a_numpy_function_has_first_and_second_derivatives_in_pytorch():
    u = torch.rand(6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    rate = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    operation = source.as_torch(relax)
    np.testing.assert_array_equal(operation(u, rate).detach(), relax(u.detach().numpy(), 0.3))
    assert torch.autograd.gradcheck(operation, (u, rate))
    assert torch.autograd.gradgradcheck(operation, (u, rate))


def wave(x):
    return np.sin(2 * x[:, 0]) * np.exp(x[:, 1])


def test_the_operators_and_diagnose_accept_a_numpy_function():
    x = torch.rand(7, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    operation = source.as_torch(wave)
    torch.testing.assert_close(operators.laplacian(operation, x)[:, 0], -3 * operation(x))
    torch.testing.assert_close(operators.biharmonic(operation, x)[:, 0], 9 * operation(x))
    torch.testing.assert_close(operators.batch_hessian(operation, x)[:, 0, 1, 1], operation(x))
    assert gradsight.diagnose(operation, x).ok


def ripple(a):
    return a + 0.3 * np.sin(9 * a) * np.roll(a, 1, axis=1)


def torch_ripple(x):
    return x + 0.3 * torch.sin(9 * x) * x.roll(1, 1)


def in_one_line(x):
    return torch.from_numpy(ripple(x.detach().cpu().numpy())).to(x.device)


def in_statements(x):
    a = x.detach().numpy().astype(np.float64)
    shifted = np.roll(a, 1, axis=1)
    a = a + 0.3 * np.sin(9 * a) * shifted
    return torch.tensor(a, dtype=x.dtype)


def with_the_tensors_shape(x):
    a = x.detach().numpy().reshape(x.shape[0], -1)
    return torch.as_tensor(ripple(a).reshape(x.shape))


def row_by_row(x):
    a = np.asarray(x.detach())
    out = np.empty_like(a)
    for row in range(len(a)):
        out[row] = ripple(a[row : row + 1])[0]
    return x.new_tensor(out)


def leave(x):
    return x.detach().numpy()


def through_a_helper(x):
    return torch.from_numpy(ripple(leave(x)))


def example_by_example(x):
    return torch.stack([torch.from_numpy(ripple(one.detach().numpy()[None])[0]) for one in x])


def in_a_loop(x):
    rows = []
    for one in x.detach():
        a = one.numpy()
        rows.append(ripple(a[None])[0])
    return torch.from_numpy(np.stack(rows))


def under_no_grad(x):
    with torch.no_grad():
        a = x.numpy(force=True)
        b = ripple(a)
    return torch.from_numpy(b).float()


def into_a_tensor(x):
    out = torch.empty_like(x)
    for row in range(x.size(0)):
        a = x[row].unsqueeze(1).permute(1, 0).detach().cpu().numpy()
        if not a.size:
            continue
        out[row] = torch.from_numpy(ripple(a)).view(-1).to(x.device)
    return out


def scaled_and_gathered(x):
    x = 2 * x
    rows = []
    for one in x:
        rows.append(torch.tensor(ripple((one / 2).data.numpy()[None])))
    return F.dropout(torch.cat(rows, dim=0), training=False)


class InAModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.depth, self.shift = 0.3, np.roll(np.eye(FEATURES, dtype=np.float32), 1, axis=1)

    def mix(self, a):
        return self.depth * np.sin(9 * a) * (a @ self.shift)

    def forward(self, x):
        a = x.detach().numpy()
        return torch.from_numpy(a + self.mix(a))


STAGES = [in_one_line, in_statements, with_the_tensors_shape, row_by_row, through_a_helper, example_by_example]
STAGES += [in_a_loop, under_no_grad, into_a_tensor, scaled_and_gathered, InAModule()]


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: getattr(stage, "__name__", "in_a_module"))
def test_the_audit_takes_the_exact_gradient_of_a_numpy_stage(stage):
    model = Staged(stage)
    result = gradsight.audit(model, *examples(model, 24), eps=EPS, budget="quick")
    assert result.verdict == "repaired"
    assert GENERATED in result.repairs[0]
    assert_gradient_is_that_of(Staged(torch_ripple), result)


def in_compiled_code(x):
    a = x.detach().numpy()
    return torch.from_numpy(np.frombuffer(a.tobytes(), np.float32).reshape(a.shape) * 2)


def test_the_audit_settles_for_a_stand_in_where_no_derivative_can_be_written():
    model = Staged(in_compiled_code)
    x, y = examples(model)
    result = gradsight.audit(model, x, y, eps=EPS, budget="quick")
    assert result.verdict == "repaired"
    assert not any(GENERATED in repair for repair in result.repairs)
    assert torch.equal(result.robust, survivors(model, corners(model, x, y), y))


# A fixed-point model in the audit.


@pytest.mark.parametrize("bits", [3, 16])
def test_the_audit_scores_a_fixed_point_model_itself(bits):
    model = Staged()
    x, y = examples(model)
    deployed = sy.fix_prec(copy.deepcopy(model), precision_fractional=bits)
    result = gradsight.audit(deployed, x, y, eps=EPS, budget="quick")

    def in_integers(x):
        return ((x * 2**bits).round() @ (model.head.weight * 2**bits).round().T / 2**bits).round()

    assert torch.equal(result.clean, survivors(in_integers, x, y))
    assert torch.equal(result.robust, survivors(in_integers, corners(model, x, y), y))
    assert torch.equal(result.robust, survivors(model, corners(model, x, y), y)) == (bits == 16)
    assert sy.float_twin(deployed).head.weight.equal((model.head.weight * 2**bits).round() / 2**bits)


def test_the_audit_takes_a_model_on_shares():
    model = Staged()
    x, y = examples(model, 16)
    alice, bob, dealer = (sy.VirtualWorker(id=f"together-{name}") for name in ("alice", "bob", "dealer"))
    deployed = sy.share(sy.fix_prec(copy.deepcopy(model)), alice, bob, crypto_provider=dealer)
    result = gradsight.audit(deployed, x, y, eps=EPS, budget="quick")
    assert 0 < result.robust_accuracy < result.clean_accuracy == 1
    assert torch.equal(result.robust, survivors(model, corners(model, x, y), y))
    assert not result.random
    assert "AdditiveSharingTensor" in repr(deployed.head.weight)


def test_the_audit_repairs_a_masked_model_in_fixed_point():
    model = Staged(quantise)
    x, y = examples(model)
    result = gradsight.audit(sy.fix_prec(copy.deepcopy(model)), x, y, eps=EPS, budget="quick")
    assert torch.equal(result.robust, survivors(model, corners(model, x, y), y))
    assert inspect.getsourcelines(quantise)[1] + 1 in [finding.line for finding in result.findings]


# Why a physics-informed loss has no gradient.


class Field(nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.activation, self.last = nn.Linear(2, 16), activation, nn.Linear(16, 1)

    def forward(self, x):
        return self.last(self.activation(self.first(x)))


def nested_laplacian(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return sum(torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i : i + 1] for i in range(2))


def mindelec_laplacian(model, x):
    return sum(operators.SecondOrderGrad(model, i, i, 0)(x) for i in range(2))


class Residual(nn.Module):
    def __init__(self, field, laplacian):
        super().__init__()
        self.field, self.laplacian = field, laplacian

    def forward(self, x):
        return (self.laplacian(self.field, x) + 1).square().mean()


@pytest.mark.parametrize("as_module", [True, False])
@pytest.mark.parametrize("laplacian", [operators.laplacian, nested_laplacian, mindelec_laplacian])
@pytest.mark.parametrize("activation", [torch.relu, nn.LeakyReLU(), torch.tanh], ids=["relu", "leaky", "tanh"])
def test_diagnose_explains_a_laplacian_that_teaches_nothing(activation, laplacian, as_module):
    loss = Residual(Field(activation), laplacian)
    x = torch.rand(32, 2)
    gradients = torch.autograd.grad(loss(x), list(loss.parameters()), materialize_grads=True)
    learns = any(gradient.any() for gradient in gradients)
    findings = gradsight.diagnose(loss if as_module else lambda x: loss(x), x).findings
    assert learns == (activation is torch.tanh)
    if learns:
        # The last bias is lost in any second derivative.
        assert {name for finding in findings for name in finding.parameters or ["?"]} <= {"field.last.bias"}
    else:
        assert (findings[0].file, findings[0].line) == (__file__, inspect.getsourcelines(Field.forward)[1] + 1)
        assert "second derivative is zero" in findings[0].message


# Adversarial training, and the audit of its run.


def coarse_classifier():
    model = Staged(lambda x: torch.round(64 * x) / 64 - 0.5)
    nn.init.zeros_(model.head.weight)
    return model


def run_command(line, folder):
    command = [sys.executable, "-m", "gradsight", *shlex.split(line)]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_audit_takes_the_folder_of_an_adversarial_run(tmp_path):
    """One feature is sturdy and mostly right. The others are always right, but an attacker can turn them."""
    y = torch.arange(128) % 2
    sign = 2.0 * y[:, None] - 1
    sturdy = 0.5 + 0.4 * sign * torch.where(torch.arange(128)[:, None] < 116, 1, -1)
    x = torch.cat([sturdy, (0.5 + 0.05 * sign).expand(128, FEATURES - 1)], 1)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())

    train = f"train {shlex.quote(__file__)}:coarse_classifier data.npz --epochs 15 --batch-size 32 --lr 0.05"
    run_command(f"{train} --adversarial 0.1 --adversarial-steps 3 --out run", tmp_path)
    run_command("audit run data.npz --eps 0.1 --budget quick --out audited", tmp_path)

    result, model = load_result(tmp_path / "audited"), load_model(tmp_path / "run").model
    assert result.verdict == "repaired"
    assert torch.equal(result.robust, survivors(model, corners(model, x, y, 0.1), y))
    assert result.robust_accuracy == 116 / 128  # all that the sturdy feature can give


# The examples.


def test_the_surrogate_example_gets_one_gradient_from_every_part():
    x = torch.tensor([[0.3, 0.9]])
    for gradient in one_surrogate.gradients(x).values():
        torch.testing.assert_close(gradient, 2 * quantise(x))


def test_the_numpy_example_is_exact_to_second_order_and_audited_exactly():
    assert numpy_stage.is_exact_to_second_order()
    result = numpy_stage.audit(count=12)
    assert result.verdict == "repaired"
    assert GENERATED in result.repairs[0]


def test_the_fixed_point_example_finds_16_bits_as_robust_as_floats():
    floats, fine, coarse = fixed_point_audit.audits(count=12, bits=[16, 2]).values()
    assert 0 < floats.robust_accuracy < floats.clean_accuracy
    assert torch.equal(fine.robust, floats.robust)
    assert coarse.clean_accuracy < floats.clean_accuracy
