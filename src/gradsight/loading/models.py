"""Build the model that a spec names."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from gradsight.errors import GradsightError
from gradsight.intercept.seeding import seeded
from gradsight.loading.code import load_object, running
from gradsight.loading.huggingface import load_pretrained
from gradsight.loading.loaded import LoadedModel
from gradsight.loading.messages import cause, listing
from gradsight.loading.normalization import Normalized
from gradsight.loading.weights import load_weights

_WEIGHT_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".bin", ".pkl", ".tar")
_SETTING = re.compile(r"(n|num)_\w+|\w*(classes|cfg|config|args|path|weights|pretrained|device|name|width|depth|arch)")


def load_model(
    spec: str,
    *,
    weights: Path | str | None = None,
    normalize: tuple[Sequence[float], Sequence[float]] | None = None,
    device: str | torch.device = "cpu",
) -> LoadedModel:
    """Load ``FILE.py:NAME``, ``package.module:NAME``, ``hf:NAME`` or a run folder of ``gradsight train``."""
    spec = str(spec)
    if spec.startswith("hf:"):
        if normalize:
            raise GradsightError(f"{spec} already normalises its input. Leave out --normalize.")
        loaded = load_pretrained(spec.removeprefix("hf:"), weights)
    else:
        model = _from_run(Path(spec)) if Path(spec).is_dir() else _from_code(spec)
        if weights is not None:
            if not isinstance(model, nn.Module):
                raise GradsightError(f"{spec} is a plain function, so it cannot take weights. Name an nn.Module.")
            load_weights(model, weights)
        loaded = LoadedModel.of(model)
    if normalize:
        loaded = replace(loaded, model=Normalized(loaded.model, *normalize))
    if isinstance(loaded.model, nn.Module):
        try:
            loaded.model.to(device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise GradsightError(f"Cannot use the device {str(device)!r} ({cause(error)}).") from error
    return loaded


def _from_run(folder: Path) -> nn.Module:
    if (folder / "preprocessor_config.json").is_file():
        raise GradsightError(f"{folder} holds a Hugging Face model. Write hf:{folder}.")
    from gradsight.training import checkpoint
    from gradsight.training.models import BUILT_IN

    if not checkpoint.is_run(folder):
        raise GradsightError(
            f"{folder} is a folder with no checkpoint of `gradsight train`. Name FILE.py:NAME or a run."
        )
    header = checkpoint.load(folder, tensors=False).header
    spec = header.origin.model
    with seeded(header.settings.seed):  # as in training, for whatever is random and not in the state dict
        own = cast(nn.Module, _from_code(spec)) if spec and spec not in BUILT_IN else None
    return checkpoint.load_trained(folder, own)


def _from_code(spec: str) -> Callable[..., Any]:
    if spec.lower().endswith(_WEIGHT_SUFFIXES) and Path(spec).is_file():
        raise GradsightError(
            f"{spec} is a saved file, and loading a whole model from one would run code. "
            f"Name the code that builds it: FILE.py:NAME --weights {spec}."
        )
    if ":" not in spec and not spec.endswith(".py"):
        raise GradsightError(
            f"Cannot load the model {spec!r}: write FILE.py:NAME, package.module:NAME, hf:NAME or a run folder."
        )
    found = load_object(spec)
    if not callable(found):
        raise GradsightError(f"{spec} is of type {type(found).__name__}. Name a model, or its factory or class.")
    if isinstance(found, nn.Module):
        return found
    if required := _required_parameters(found):
        if inspect.isclass(found) or len(required) > 1 or _is_setting(required[0]):
            raise GradsightError(
                f"{spec} needs arguments ({listing(parameter.name for parameter in required)}). "
                "Write a function without arguments that builds the model, and name that."
            )
        return found  # a function of the input is itself the model
    with running(f"Calling {spec}"):
        model = found()
    if not callable(model) or inspect.isclass(model):
        raise GradsightError(f"{spec} returned {type(model).__name__}. It should return the model.")
    return model


def _required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # built in
        return []
    return [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _is_setting(parameter: inspect.Parameter) -> bool:
    annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
    return annotation in ("int", "str", "bool", "float", "dict", "Path") or bool(_SETTING.fullmatch(parameter.name))
