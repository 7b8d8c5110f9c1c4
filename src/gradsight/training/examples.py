"""Any dataset as something that gives batches by index, and the batch that each ticket stands for."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from gradsight.errors import GradsightError

Batch = tuple[Any, Any]
_CHUNK = 256


class Examples:
    """A pair of arrays ``(inputs, targets)``, or a map-style dataset of ``(input, ..., target)`` items.

    Pixels, NumPy's floats and an input of the default dtype take the precision of `model`. Other dtypes were chosen.
    """

    def __init__(self, data: Any, name: str = "training data", model: object = None) -> None:
        self.name, self._dtype = name, _precision_of(model)
        if isinstance(data, DataLoader | IterableDataset) or not hasattr(data, "__getitem__"):
            raise GradsightError(
                f"The {name} is a {type(data).__name__}, which cannot be read by index. "
                "Pass a pair (inputs, targets) or a map-style dataset, such as loader.dataset."
            )
        if type(data) is TensorDataset:
            data = data.tensors
        self._columns: list[Any] | None = None
        self._dataset = data
        if isinstance(data, tuple | list) and data and all(hasattr(part, "shape") for part in data):
            self._columns, self._dataset = [np.asarray(part) if hasattr(part, "iloc") else part for part in data], None
            lengths = [len(column) if column.shape else 0 for column in self._columns]
            if len(lengths) < 2 or len(set(lengths)) > 1:
                raise GradsightError(f"The {name} needs inputs and targets of one length, but has lengths {lengths}.")
            if any(isinstance(column, np.ndarray) and column.dtype.kind not in "biufc" for column in self._columns):
                raise GradsightError(f"The {name} holds text or objects. Give numbers, and number classes from 0.")
        if len(self) == 0:
            raise GradsightError(f"The {name} is empty.")

    def __len__(self) -> int:
        return len(self._columns[0] if self._columns else self._dataset)

    def take(self, indices: np.ndarray) -> Batch:
        if self._columns:
            parts = [_rows(column, indices, self._dtype) for column in self._columns]
        else:
            parts = default_collate([self._dataset[index] for index in indices.tolist()])
            if not isinstance(parts, tuple | list) or len(parts) < 2:
                raise GradsightError(f"Each item of the {self.name} must be a pair (input, target).")
        *inputs, targets = parts
        if isinstance(inputs[0], Tensor) and inputs[0].dtype == torch.uint8:
            inputs[0] = inputs[0].to(self._dtype).div_(255)
        elif isinstance(inputs[0], Tensor) and inputs[0].dtype == torch.get_default_dtype():
            inputs[0] = inputs[0].to(self._dtype)
        return inputs[0] if len(inputs) == 1 else tuple(inputs), targets.long() if is_labels(targets) else targets

    def first(self, count: int) -> Batch:
        return self.take(np.arange(min(count, len(self))))

    def chunks(self, size: int = _CHUNK) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))))

    @cached_property
    def labels(self) -> np.ndarray | None:
        """Every example's class, or None when the targets are not classes."""
        head = self.first(16)[1]
        if not is_labels(head):
            return None
        if self._columns:
            labels = _rows(self._columns[-1], np.arange(len(self)), self._dtype).long()
        elif (listed := self._listed_targets()) is not None and listed[: len(head)].equal(head):
            labels = listed
        else:
            labels = torch.cat([targets for _, targets in self.chunks()])
        return labels.cpu().numpy() if labels.min() >= 0 else None

    def _listed_targets(self) -> Tensor | None:
        """The ``targets`` attribute of torchvision's datasets, which saves decoding every image."""
        try:
            listed = torch.as_tensor(self._dataset.targets)
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return None
        return listed.long() if is_labels(listed) and len(listed) == len(self) else None

    def fingerprint(self) -> str:
        """Tells this data from other data. Items of a dataset may be random, so only their labels count."""
        digest = hashlib.sha256(str(len(self)).encode())
        if self.labels is not None:
            digest.update(self.labels.tobytes())
        if self._columns:
            for part in self.take(np.linspace(0, len(self) - 1, 16).astype(np.int64)):
                for tensor in part if isinstance(part, tuple) else (part,):
                    digest.update(tensor.cpu().half().numpy().tobytes())
        return digest.hexdigest()[:16]


class Batches:
    """The batch of ticket ``n`` depends on the seed and ``n`` alone, so no schedule can choose it."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        self.examples, self.seed = examples, seed
        self.size = min(batch_size, len(examples))
        self.per_epoch = -(-len(examples) // self.size)
        self._shuffled: tuple[int, np.ndarray] | None = None

    def indices(self, ticket: int) -> np.ndarray:
        epoch, position = divmod(ticket, self.per_epoch)
        shuffled = self._shuffled
        if shuffled is None or shuffled[0] != epoch:
            shuffled = self._shuffled = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.examples))
        # The remainder is spread over the epoch: a last batch of a few examples would be a loud, skewed update.
        total = len(self.examples)
        return shuffled[1][position * total // self.per_epoch : (position + 1) * total // self.per_epoch]

    def labels(self, ticket: int) -> np.ndarray | None:
        labels = self.examples.labels
        return None if labels is None else labels[self.indices(ticket)]


def call(model: torch.nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def is_images(inputs: object) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.is_floating_point()


def is_labels(targets: object) -> bool:
    if not isinstance(targets, Tensor) or targets.ndim != 1:
        return False
    return not (targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool)


def _precision_of(model: object) -> torch.dtype:
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else torch.get_default_dtype()


def _rows(column: Any, indices: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Any array that takes a list of rows will do, so data on disk stays there."""
    if isinstance(column, Tensor):
        return column.detach().index_select(0, torch.from_numpy(indices).to(column.device))
    rows = torch.as_tensor(column[indices])
    return rows.to(dtype) if rows.is_floating_point() else rows
