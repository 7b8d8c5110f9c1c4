"""How a model does on held-out data, class by class."""

from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from gradsight.errors import GradsightError
from gradsight.intercept import map_tensors, tensors_in
from gradsight.training.examples import Batch, Examples, call, is_labels
from gradsight.training.learner import Task, device_of
from gradsight.training.worker import describe


class Scores(BaseModel, frozen=True):
    """Everything but ``loss`` needs a classifier. Lists have one entry for each label."""

    loss: float
    accuracy: float | None = None
    prediction_rates: list[float] = []
    mean_logits: list[float] = []
    margins: list[float] = []  # mean of the label's logit less the best other logit


@torch.no_grad()
def evaluate(task: Task, examples: Examples) -> Scores:
    """Score the model as it stands, in evaluation mode and without augmentation."""
    loss, correct, sums = 0.0, 0, None
    for batch in examples.chunks(task.batches.size):
        output, targets, batch_loss = _forward(task, batch, examples)
        loss += batch_loss * _length(batch)
        if examples.labels is not None and (logits := _logits(output)) is not None:
            correct += int((logits.argmax(1) == targets).sum())
            sums = _sums_by_label(logits) + (0 if sums is None else sums)
    if sums is None:
        return Scores(loss=loss / len(examples))
    rates, mean_logits, margins = (sums / len(examples)).tolist()
    return Scores(
        loss=loss / len(examples),
        accuracy=correct / len(examples),
        prediction_rates=rates,
        mean_logits=mean_logits,
        margins=margins,
    )


@torch.no_grad()
def rehearse(task: Task, examples: Examples) -> None:
    """One small forward pass, so that a model that does not fit the data fails before any worker starts."""
    indices = np.arange(min(len(examples), 4))
    if examples.labels is not None:
        indices[-1] = examples.labels.argmax()
    _forward(task, examples.take(indices), examples)


@torch.no_grad()
def load_into(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, mine in (*model.named_parameters(), *model.named_buffers()):
        if name in tensors:
            mine.copy_(tensors[name])


def _forward(task: Task, batch: Batch, examples: Examples) -> tuple[Any, Any, float]:
    device = device_of(task.model)
    inputs, targets = map_tensors(lambda tensor: tensor.to(device), batch)
    try:
        output = call(task.model.eval(), inputs)
        return output, targets, float(task.loss(output, targets).mean())
    except Exception as error:
        raise GradsightError(
            f"The model and loss fail on the {examples.name}. {describe(error).rstrip('.')}. "
            f"The batch has inputs of {_spell(inputs)} and targets of {_spell(targets)}. {_advice(task, targets)}"
        ) from error


def _spell(nest: Any) -> str:
    return ", ".join(f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}" for x in tensors_in(nest)) or "no tensor"


def _advice(task: Task, targets: Any) -> str:
    flat = isinstance(targets, Tensor) and targets.numel() == len(targets)
    if flat and task.loss is nn.functional.cross_entropy and not is_labels(targets):
        return "Give labels as a flat array of integers, or pass a loss for these targets."
    return "Check the shape and dtype of the inputs, and that the model has an output for every label."


def _logits(output: Any) -> Tensor | None:
    logits = getattr(output, "logits", output)
    return logits if isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1 else None


def _sums_by_label(logits: Tensor) -> Tensor:
    logits = logits.cpu().double()
    predicted = nn.functional.one_hot(logits.argmax(1), logits.shape[1]).bool()
    best, second = logits.topk(2).values.split(1, dim=1)
    margins = logits - second.where(predicted, best)
    return torch.stack([predicted.sum(0).double(), logits.sum(0), margins.sum(0)])


def _length(nest: Any) -> int:
    if isinstance(nest, Tensor):
        return len(nest)
    return _length(next(iter(nest.values())) if isinstance(nest, dict) else nest[-1])
