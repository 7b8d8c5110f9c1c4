"""Slips from research code, and healthy look-alikes. A line marked ``# culprit`` is one to blame."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.suites.faults import LABELS, REFERENCE, W_IN, W_OUT, Case, _rows


def _scores(x):
    return torch.tanh(x @ W_IN) @ W_OUT


def sampled_action(x):
    action = torch.distributions.Normal(x, 0.1).sample()  # culprit
    return (action - REFERENCE).square().mean()


def dice_of_hard_mask(x):
    mask = (x.sigmoid() > 0.5).float()  # culprit
    truth = (REFERENCE > 0).float()
    return 1 - 2 * (mask * truth).sum() / (mask.sum() + truth.sum()) + 1e-3 * x.square().mean()


def retyped(x):
    hidden = (x * 10).type(torch.LongTensor).type(torch.FloatTensor)  # culprit
    return _scores(hidden / 10).sum()


def type_of_labels(x):
    return (_scores(x).sum(dim=1).type_as(LABELS) - LABELS).float().square().mean()  # culprit


def python_maximum(x):
    peak = max(row.sum().item() for row in x)  # culprit
    return (x.sum(dim=1) - peak).exp().sum()


def cosine_of_zero(x):
    centred = x - x[:1]
    return (centred / centred.norm(dim=1, keepdim=True)).sum()  # culprit


def entropy_of_sparse(x):
    share = F.relu(x) / F.relu(x).sum()
    return -(share * share.log()).sum()  # culprit


def cube_root(x):
    return (x ** (1 / 3)).nansum()  # culprit


def angle_at_origin(x):
    spectrum = torch.fft.rfft(x - x.mean(dim=1, keepdim=True))
    power = spectrum.real[:, 1:] ** 2 * 0
    return power.sqrt().sum() + spectrum.abs().sum()  # culprit


def repeated_eigenvalues(x):
    matrix = torch.eye(6) * x.square().mean()
    return (torch.linalg.eigh(matrix).eigenvectors * REFERENCE[:1]).sum()  # culprit


def pixel_coordinates(x):
    column = (x.sigmoid() * 5).round().long()  # culprit
    return REFERENCE.gather(1, column).sum()


def stale_state(x):
    state = torch.zeros(3, 6)
    for _ in range(3):
        state.data = torch.tanh(state + x)  # culprit
    return state.sum() + x.mean()


def evaluated_teacher(x):
    @torch.inference_mode()  # culprit
    def features(batch):
        return torch.tanh(batch @ W_IN)  # culprit

    return features(x).clone().square().sum() + x.abs().mean()


def sigmoid_before_loss(x):
    probability = torch.sigmoid(200 * x.sum(dim=1) + 900)  # culprit
    return F.binary_cross_entropy(probability, torch.zeros(3))


def clamped_backwards(x):
    return x.clamp(min=1.0, max=-1.0).square().sum()  # culprit


def normalised_scalar(x):
    return F.layer_norm(x.sum(dim=1, keepdim=True), (1,)).sum()  # culprit


def floor_division(x):
    return ((x * 100) // 7).mean() + x.mean()  # culprit


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient  # culprit


def saved_the_output(x):
    return _Square.apply(x).sum()  # culprit


def mixed_up(x):
    share = np.random.beta(2, 2)  # culprit
    return _scores(share * x + (1 - share) * x.flip(0)).square().sum()


def overwritten_activation(x):
    hidden = torch.sigmoid(x)
    hidden *= 2  # culprit
    return hidden.sum()


def interpolated_outside(x):
    curve = np.interp(x.detach().numpy(), [-3, 0, 3], [0, 1, 4])  # culprit
    return (torch.as_tensor(curve) * x).sum()  # culprit


def gumbel_free_choice(x):
    soft = _scores(x).softmax(dim=1)
    hard = F.one_hot(soft.argmax(dim=1), 4).float()
    return ((hard - soft.detach() + soft) * torch.arange(4.0)).sum()


def sinkhorn(x):
    plan = -torch.cdist(x, REFERENCE + 5)
    for _ in range(5):
        plan = plan - plan.logsumexp(dim=1, keepdim=True)
        plan = plan - plan.logsumexp(dim=0, keepdim=True)
    return (plan.exp() * torch.arange(9.0).view(3, 3).square()).sum()


def packed_sequences(x):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        cell = nn.GRU(1, 4, batch_first=True)
    packed = nn.utils.rnn.pack_padded_sequence(x[..., None], [6, 4, 2], batch_first=True)
    return cell(packed)[1].square().sum()


def sparse_product(x):
    return torch.sparse.mm(torch.eye(3).to_sparse(), x).square().sum()


def scattered_maximum(x):
    groups = torch.tensor([0, 0, 1, 1, 2, 2]).expand(3, 6)
    return torch.zeros(3, 3).scatter_reduce(1, groups, x, "amax", include_self=False).sum()


def solved_system(x):
    factor = torch.linalg.cholesky(x @ x.T + torch.eye(3))
    return torch.cholesky_solve(REFERENCE, factor).square().sum() + factor.diagonal().log().sum()


def guarded_by_assertion(x):
    loss = _scores(x).logsumexp(dim=1).mean()
    if not torch.isfinite(loss) or loss.item() > 1e6:
        raise FloatingPointError(f"the loss is {loss:.3f}")
    return loss


def quantile_loss(x):
    error = x - REFERENCE
    return ((0.9 - (error < 0).float()) * error).mean() + x.quantile(0.3)


def functional_gradient(x):
    return torch.func.vmap(torch.func.grad(lambda row: row.sin().prod()))(x).square().sum()


def minus_infinity_mask(x):
    scores = (x @ x.T).masked_fill(torch.eye(3, dtype=torch.bool), -torch.inf)
    return F.cross_entropy(scores / 4, torch.tensor([1, 2, 0]))


def _faulty(kind, *functions):
    return [Case(function, _rows, kind, ("# culprit",)) for function in functions]


CASES = [
    *_faulty("cut", sampled_action, dice_of_hard_mask, retyped, type_of_labels, python_maximum, pixel_coordinates),
    *_faulty("cut", stale_state, evaluated_teacher, interpolated_outside),
    *_faulty("nonfinite", cosine_of_zero, entropy_of_sparse, cube_root, angle_at_origin, repeated_eigenvalues),
    *_faulty("saturated", sigmoid_before_loss, clamped_backwards),
    *_faulty("flat", normalised_scalar, floor_division),
    *_faulty("wrong", saved_the_output, overwritten_activation),
    *_faulty("random", mixed_up),
    *(Case(each, _rows, None, ()) for each in (gumbel_free_choice, sinkhorn, packed_sequences, sparse_product)),
    *(Case(each, _rows, None, ()) for each in (scattered_maximum, solved_system, guarded_by_assertion, quantile_loss)),
    *(Case(each, _rows, None, ()) for each in (functional_gradient, minus_infinity_mask)),
]
