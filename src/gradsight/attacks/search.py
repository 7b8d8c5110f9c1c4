"""The bookkeeping that all attacks share: every candidate is judged here, and the best one is kept."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradsight.attacks import losses
from gradsight.attacks.eot import EOT, Model
from gradsight.attacks.threat import Threat
from gradsight.errors import GradsightError, GradsightWarning

# A win smaller than this share of the scores can vanish when the batch size changes, so the search goes on.
_SAFE_LEAD = 1e-5


class NoGradientError(GradsightError):
    """The model's output cannot be differentiated by its input."""


@dataclass(frozen=True)
class AttackResult:
    """The best input found for each example, whether it is misclassified, and the passes spent.

    `passes` counts one for each example sent forward and one for each sent backward.
    """

    adversarial: Tensor
    fooled: Tensor
    passes: int


class Visit(NamedTuple):
    value: Tensor
    gradient: Tensor
    scores: Tensor


class Search:
    """The state of an attack on one batch. `rows` always index that batch, without repeats."""

    def __init__(self, model: Model, x: Tensor, y: Tensor, threat: Threat, seed: int = 0, stop_early: bool = True):
        _check_batch(x, y, threat)
        self.model, self.threat, self.stop_early = model, threat, stop_early
        with torch.inference_mode(False):
            self.x, self.y, self.best = x.detach().clone(), y.to(x.device).long().clone(), x.detach().clone()
        self.generator = torch.Generator().manual_seed(seed)
        self.margin = torch.full((len(x),), -torch.inf, dtype=torch.float64, device=x.device)
        self.fooled = torch.zeros(len(x), dtype=torch.bool, device=x.device)
        self.settled = torch.zeros_like(self.fooled)
        self.passes = 0
        self.saw_gradient: bool | None = None
        self.saw_nonfinite = False

    def open_rows(self) -> Tensor:
        return (~self.settled).nonzero()[:, 0]

    def begin(self) -> Tensor:
        """Score the clean batch, which settles the examples that are wrong already."""
        if not len(self.x):
            return self.x.new_zeros(0, 2)
        return self.visit(self.open_rows(), self.x).scores

    def visit(
        self,
        rows: Tensor,
        points: Tensor,
        loss: losses.Loss = losses.margin,
        target: Tensor | None = None,
        differentiate: bool = False,
    ) -> Visit:
        """Run the model on one candidate for each row. The gradient is empty unless asked for."""
        model, draws = (self.model.model, self.model.draws) if isinstance(self.model, EOT) else (self.model, 1)
        y = self.y[rows]
        visits = [self._run(model, points, y, loss, target, differentiate) for _ in range(draws)]
        visit = (
            visits[0] if draws == 1 else Visit(*(torch.stack(part).mean(dim=0) for part in zip(*visits, strict=True)))
        )
        wrong = torch.stack([each.scores.argmax(dim=1) != y for each in visits]).all(dim=0)
        self._keep_best(rows, points, visit.scores, wrong)
        return visit

    def result(self) -> AttackResult:
        if self.saw_nonfinite or self.saw_gradient is False:
            fault = "held NaN or inf" if self.saw_nonfinite else "was zero everywhere"
            advice = "so this attack overstates robustness. Use gradsight.audit, or attack gradsight.repair(model, x)."
            warnings.warn(f"The gradient {fault}, {advice}", GradsightWarning, stacklevel=3)
        return AttackResult(self.best, self.fooled, self.passes)

    def _run(
        self, model: Model, points: Tensor, y: Tensor, loss: losses.Loss, target: Tensor | None, differentiate: bool
    ) -> Visit:
        self.passes += len(points) * (2 if differentiate else 1)
        if not differentiate:
            with torch.no_grad():
                scores = _checked_scores(model(points.clone()), y)
                return Visit(loss(scores, y, target), points.new_empty(0), scores)
        with torch.inference_mode(False), torch.enable_grad():
            leaf = (points.clone() if points.is_inference() else points.detach()).requires_grad_()
            scores = _checked_scores(model(leaf.clone()), y)  # a clone, since a model may write to its input
            value = loss(scores, y.clone(), None if target is None else target.clone())
            gradient = torch.autograd.grad(value.sum(), leaf, allow_unused=True)[0] if value.requires_grad else None
        if gradient is None:
            raise NoGradientError(
                "The model's output has no gradient by its input. gradsight.diagnose(model, x) names the line, and "
                "gradsight.repair(model, x) gives a model that can be attacked."
            )
        if not gradient.sum().isfinite():
            self.saw_nonfinite = self.saw_nonfinite or not gradient.isfinite().all()
            gradient = gradient.nan_to_num(nan=0.0)
        self.saw_gradient = self.saw_gradient or bool(gradient.any())
        return Visit(value.detach(), gradient, scores.detach())

    def _keep_best(self, rows: Tensor, points: Tensor, scores: Tensor, wrong: Tensor) -> None:
        lead = losses.margin(scores, self.y[rows]).double()
        was_fooled = self.fooled[rows]
        better = torch.where(wrong == was_fooled, lead > self.margin[rows], wrong).nonzero()[:, 0]
        if not len(better):
            return
        rows, lead, wrong = rows[better], lead[better], wrong[better]
        self.best[rows], self.margin[rows], self.fooled[rows] = points[better], lead, wrong
        if self.stop_early:
            size = losses.score_of(scores[better], self.y[rows]).abs()
            self.settled[rows] = wrong & ~((lead > 0) & (lead < _SAFE_LEAD * size))


def _check_batch(x: Tensor, y: Tensor, threat: Threat) -> None:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim >= 2):
        raise GradsightError("x must be a floating-point tensor with one example in each row.")
    if not isinstance(y, Tensor) or y.shape != (len(x),) or y.is_floating_point():
        raise GradsightError(f"y must be a tensor of {len(x)} integer labels, one for each row of x.")
    low, high = threat.limits(x)
    if not ((x >= low) & (x <= high)).all():
        raise GradsightError(
            f"x runs from {float(x.min()):g} to {float(x.max()):g}, which is outside bounds={threat.bounds}. "
            "Scale x, or give its bounds."
        )


def _checked_scores(scores: Tensor, y: Tensor) -> Tensor:
    if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != len(y) or scores.shape[1] < 2:
        got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise GradsightError(f"The model must return scores of shape ({len(y)}, classes), but returned {got}.")
    low, high = (int(end) for end in y.aminmax())
    if low < 0 or high >= scores.shape[1]:
        raise GradsightError(f"Labels run from {low} to {high}, but the model has {scores.shape[1]} classes.")
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def require_positive(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise GradsightError(f"{name} must be 1 or more, not {count}.")
