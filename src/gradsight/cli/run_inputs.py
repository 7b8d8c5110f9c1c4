"""The model and data of a training run, loaded from the names that its checkpoint keeps."""

from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from gradsight import loading
from gradsight.errors import GradsightError
from gradsight.report.terminal import console, literal
from gradsight.training.checkpoint import Origin
from gradsight.training.models import BUILT_IN

_LARGEST_IN_MEMORY = 2 * 2**30


class RunInputs(NamedTuple):
    model: torch.nn.Module | str
    data: tuple[Any, torch.Tensor]
    val: tuple[Any, torch.Tensor] | None
    classes: tuple[str, ...] | None


def renamed(origin: Origin, **names: str | Path | None) -> Origin:
    """``origin`` with the names that were given, made to hold from any working directory."""
    given = {key: str(name) for key, name in names.items() if name is not None}
    for key, name in given.items():
        file, colon, factory = name.rpartition(":") if key == "model" and ":" in name else (name, "", "")
        if key != "layout" and name not in BUILT_IN and Path(file).exists():
            given[key] = f"{Path(file).resolve()}{colon}{factory}"
    return origin.model_copy(update=given)


def load(origin: Origin, seed: int) -> RunInputs:
    assert origin.model and origin.data
    loaded = None
    if origin.model not in BUILT_IN:
        if origin.model.isidentifier() and not Path(origin.model).exists():
            raise GradsightError(f"There is no model {origin.model!r}. Use {', '.join(BUILT_IN)} or FILE.py:FACTORY.")
        torch.manual_seed(seed)
        loaded = loading.load_model(origin.model)
        if not isinstance(loaded.model, torch.nn.Module):
            raise GradsightError(f"{origin.model} is a plain function, with nothing to train. Name an nn.Module.")
    data = _examples(origin.data, loaded, origin.labels, "train", origin)
    val = None
    if origin.val:
        column = origin.labels if origin.labels and not Path(origin.labels).exists() else None
        val = _examples(origin.val, loaded, origin.val_labels or column, "test", origin)
    model = origin.model if loaded is None else cast(torch.nn.Module, loaded.model)
    return RunInputs(model, _pair(data), None if val is None else _pair(val, data.classes), data.classes)


def _examples(path: str, model: Any, labels: str | None, split: Any, origin: Origin) -> loading.Examples:
    layout: Any = origin.layout
    examples = loading.load_data(path, model=model, labels=labels, split=split, layout=layout, size=origin.size)
    for note in examples.notes:
        console(stderr=True).print(literal(f"{Path(path).name}: {note}"), soft_wrap=True)
    if examples.y is None or examples.y.ndim != 1 or examples.y.is_floating_point():
        raise GradsightError(
            f"{path} has no class labels. Name them with --labels, or use gradsight.training.train for other targets."
        )
    return examples


def _pair(examples: loading.Examples, classes: tuple[str, ...] | None = None) -> tuple[Any, torch.Tensor]:
    """Inputs and labels, numbered as ``classes`` are: a validation folder may lack a class, and so count otherwise."""
    inputs, labels = examples.x, cast(torch.Tensor, examples.y)
    if classes and examples.classes and classes != examples.classes:
        if unknown := [name for name in examples.classes if name not in classes]:
            raise GradsightError(f"The validation data has the class {unknown[0]!r}, which the training data lacks.")
        labels = torch.tensor([classes.index(name) for name in examples.classes])[labels]
    fits = inputs.shape.numel() * inputs.dtype.itemsize <= _LARGEST_IN_MEMORY
    if not fits:
        return inputs, labels
    return inputs[:].numpy(), labels  # as an array, it takes the model's precision
