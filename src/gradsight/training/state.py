"""The weights and optimiser state that all workers share, and the one function that changes them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from gradsight.errors import GradsightError
from gradsight.training.messages import Verdict
from gradsight.training.optimizers import OPTIMIZERS
from gradsight.training.settings import Settings

SHARED_MEMORY = Path("/dev/shm")
_ALIGNMENT = 64


@dataclass
class Update:
    """What a worker found on one batch. A sparse gradient is coalesced."""

    loss: float
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]

    def norm(self) -> float:
        parts = [part.values() if part.is_sparse else part for part in self.gradients.values()]
        return float(nn.utils.get_total_norm(parts))


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


class State:
    """Named CPU tensors: each trainable weight, each saved buffer, and ``SLOT/WEIGHT`` for the optimiser."""

    def __init__(self, model: nn.Module, settings: Settings, *, shared: bool = False) -> None:
        weights, buffers = trainable(model), saved_buffers(model)
        if not weights:
            raise GradsightError("The model has no parameter that requires a gradient, so there is nothing to train.")
        self.settings = settings
        self.weight_names, self.buffer_names = list(weights), list(buffers)
        self.sparse_names = _sparse_weight_names(model)
        slots = OPTIMIZERS[settings.optimizer].slots
        self._slot_names = {name: [f"{slot}/{name}" for slot in slots] for name in weights}
        self.optimizer_names = [slot for names in self._slot_names.values() for slot in names]
        like = weights | buffers | {slot: weights[name] for name in weights for slot in self._slot_names[name]}
        self.tensors = _zeros_like(like, shared)
        self.load(weights | buffers)

    @torch.no_grad()
    def load(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor)

    def snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.tensors.items()}

    def optimizer_snapshot(self) -> dict[str, Tensor]:
        return {name: self.tensors[name].clone() for name in self.optimizer_names}

    def read(self, lead: float) -> dict[str, Tensor]:
        """Weights and buffers. With a ``lead``, the weights are where momentum is about to carry them."""
        current = {name: self.tensors[name] for name in self.weight_names + self.buffer_names}
        for name in self.weight_names if lead else ():
            if name not in self.sparse_names:
                current[name] = current[name].add(self.tensors[f"velocity/{name}"], alpha=-lead)
        return current

    @torch.no_grad()
    def apply(self, update: Update, verdict: Verdict) -> None:
        """Write one update, without a lock. Training, the parameter server and the stress test all end here."""
        for name, gradient in update.gradients.items():
            weight, slots = self.tensors[name], [self.tensors[slot] for slot in self._slot_names[name]]
            if not gradient.is_sparse:
                direction = self._direction(gradient, verdict.scale * verdict.damping, weight, slots, verdict.step)
                weight.sub_(direction, alpha=verdict.rate)
                continue
            # Only the rows that the batch used are touched, also by momentum and weight decay.
            rows = gradient.indices()[0]
            slot_rows = [slot.index_select(0, rows) for slot in slots]
            direction = self._direction(
                gradient.values(), verdict.scale, weight.index_select(0, rows), slot_rows, verdict.step
            )
            weight.index_add_(0, rows, direction * -verdict.rate)
            for slot, changed in zip(slots, slot_rows, strict=True):
                slot.index_copy_(0, rows, changed)
        self.load(update.buffers)

    def _direction(self, gradient: Tensor, scale: float, weight: Tensor, slots: list[Tensor], step: int) -> Tensor:
        settings = self.settings
        if scale != 1:
            gradient = gradient * scale
        if settings.weight_decay:
            gradient = gradient.add(weight, alpha=settings.weight_decay)
        return OPTIMIZERS[settings.optimizer].direction(gradient, slots, settings.momentum, step)


def _sparse_weight_names(model: nn.Module) -> set[str]:
    tables = {
        id(module.weight)
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }
    return {name for name, weight in trainable(model).items() if id(weight) in tables}


def _zeros_like(like: dict[str, Tensor], shared: bool) -> dict[str, Tensor]:
    """Views of one block, so that sharing them takes one file descriptor."""
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in like.values()]
    block = _shared_zeros(sum(sizes)) if shared else torch.zeros(sum(sizes), dtype=torch.uint8)
    return {
        name: part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for (name, tensor), part in zip(like.items(), block.split(sizes), strict=True)
    }


def _shared_zeros(size: int) -> Tensor:
    needs = f"The weights and optimiser state need {size / 2**20:.1f} MiB of shared memory"
    remedy = "Free or enlarge it; in Docker, pass --shm-size."
    # Checked first, because on some systems a full tmpfs shows only as SIGBUS at the first write.
    if SHARED_MEMORY.is_dir() and (free := shutil.disk_usage(SHARED_MEMORY).free) < size:
        raise GradsightError(f"{needs}, but {SHARED_MEMORY} has {free / 2**20:.1f} MiB free. {remedy}")
    try:
        return torch.zeros(size, dtype=torch.uint8).share_memory_()
    except RuntimeError as error:
        raise GradsightError(f"{needs}, which the system refused ({error}). {remedy}") from error
