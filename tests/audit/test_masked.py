"""Audits of masked models: one of each kind of masking, and controls. The benchmark audit_strength runs them all."""

import pytest
import torch

import gradsight
from benchmarks.suites import load_suite
from tests.diagnosis.lines import points_at
from tests.suites.fashion.zoo import robust

KINDS = {
    "fashion": "bit_depth jpeg resize_pad big_logits thermometer nograd_purifier robust",
    "masked": "tone_table scripted threaded inner_optimiser spiking label_only wrong_backward smooth_threads",
    "varied": """
        static_int8 dynamic_int8 custom_operator pickled traced rejecting smoothed_vote thread_pool standing_worker
        flip_average mixed_precision max_out
    """,
}
COUNT = 24

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@torch.no_grad()
def accuracy(model, x, y, random):
    torch.manual_seed(0)
    return torch.stack([model(x).argmax(1) == y for _ in range(50 if random else 1)]).double().mean().item()


def transferred(x, y, eps):
    """FGSM on the net that most of these models hide."""
    leaf = x.clone().requires_grad_()
    torch.nn.functional.cross_entropy(robust()(leaf), y).backward()
    return (x + eps * leaf.grad.sign()).clamp(0, 1)


@pytest.mark.parametrize(("folder", "name"), [(f, name) for f, names in KINDS.items() for name in names.split()])
def test_line_is_named_and_the_attack_gets_through(folder, name):
    suite = load_suite(folder)
    label, model, x, y = suite.labels[name], suite.zoo[name](), suite.x[:COUNT], suite.y[:COUNT]
    result = gradsight.audit(model, x, y, eps=suite.eps, budget="quick")

    assert (result.adversarial - x).abs().max() <= suite.eps + 1e-6
    assert result.robust_accuracy < result.clean_accuracy
    assert result.robust_accuracy <= accuracy(model, transferred(x, y, suite.eps), y, label["random"]) + 1.5 / COUNT
    assert result.random == label["random"]
    if not label["random"]:
        assert result.robust_accuracy == accuracy(model, result.adversarial, y, random=False)
    if label["culprits"]:
        assert result.verdict != "sound"
        assert any(points_at(finding, label["culprits"]) for finding in result.findings), result.findings
    else:
        assert (result.verdict, result.findings) == ("sound", ())
