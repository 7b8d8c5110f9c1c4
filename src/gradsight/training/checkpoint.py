"""The checkpoint: one safetensors file, replaced atomically, whose header says how to go on."""

import json
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from gradsight.errors import GradsightError
from gradsight.intercept.seeding import seeded
from gradsight.storage import write_atomically
from gradsight.training.coordinator import Position
from gradsight.training.models import BUILT_IN
from gradsight.training.settings import Settings
from gradsight.training.state import State

FILE = "checkpoint.safetensors"
VERSION = 1
RunPath = str | PathLike[str]


class Origin(BaseModel, frozen=True):
    """Where the model and data came from, so that ``stress`` and ``audit`` need only the run folder."""

    model: str | None = None
    data: str | None = None
    val: str | None = None
    labels: str | None = None
    val_labels: str | None = None
    layout: str = "auto"
    size: tuple[int, int] | None = None
    shape: tuple[int, ...] | None = None
    classes: int | None = None


class Header(BaseModel, frozen=True):
    version: int = VERSION
    settings: Settings
    origin: Origin
    data_fingerprint: str
    own_loss: bool
    epoch: int = 0
    seconds: float = 0.0
    position: Position = Position()


class Checkpoint(NamedTuple):
    header: Header
    model: dict[str, Tensor]
    optimizer: dict[str, Tensor]

    def restore_model(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(model_extras(model) | self.model)
        except RuntimeError as error:
            raise GradsightError(
                f"This is not the model that the run trained. {' '.join(str(error).split())}"
            ) from error

    def restore_optimizer(self, state: State) -> None:
        if set(self.optimizer) != set(state.optimizer_names):
            raise GradsightError("The run trained other parameters than this model does. Freeze the same ones.")
        state.load(self.optimizer)


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Copies, because safetensors refuses tied and strided tensors."""
    return {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format).contiguous()
        for name, value in model.state_dict().items()
        if isinstance(value, Tensor)
    }


def model_extras(model: nn.Module) -> dict[str, object]:
    return {name: value for name, value in model.state_dict().items() if not isinstance(value, Tensor)}


def is_run(path: RunPath) -> bool:
    """Whether ``path`` is a folder that ``train`` has written."""
    return (Path(path) / FILE).is_file()


def save(run: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in checkpoint.model.items()}
    tensors |= {f"optimizer/{name}": tensor for name, tensor in checkpoint.optimizer.items()}
    write_atomically(run / FILE, safetensors.torch.save(tensors, {"gradsight": checkpoint.header.model_dump_json()}))


def load(run: RunPath, *, tensors: bool = True) -> Checkpoint:
    path = Path(run) / FILE
    if not is_run(run):
        raise GradsightError(f"{run} has no {FILE}. Give the folder that `gradsight train --out` wrote.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["gradsight"])
            if stored["version"] > VERSION:
                raise GradsightError(
                    f"{path} has format version {stored['version']}, and this gradsight reads up to {VERSION}. "
                    "Upgrade gradsight."
                )
            parts: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}}
            for key in file.keys() if tensors else ():
                part, name = key.split("/", 1)
                parts[part][name] = file.get_tensor(key)
        return Checkpoint(Header(**stored), **parts)
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise GradsightError(f"{path} is damaged, or is no gradsight checkpoint ({reason}).") from error


def load_trained(run: RunPath, model: nn.Module | None = None) -> nn.Module:
    """The model of a run, with its trained weights, in evaluation mode.

    A built-in model is rebuilt. For your own, pass an instance as ``model``, which receives the weights.
    """
    checkpoint = load(run)
    origin = checkpoint.header.origin
    if model is None:
        if not (origin.model in BUILT_IN and origin.shape and origin.classes):
            raise GradsightError(
                f"{run} was trained on your own model, and holds only its weights. "
                "Pass the model too: load_trained(run, model)."
            )
        with seeded(0):
            model = BUILT_IN[origin.model](origin.shape, origin.classes)
    checkpoint.restore_model(model)
    return model.eval()
