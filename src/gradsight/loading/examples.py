"""Loaded data: inputs that are read on demand, and their labels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from gradsight.loading import limits
from gradsight.loading.lazy import Array


class Rows:
    """Inputs indexed along the first axis like a tensor. Only the rows asked for are read."""

    def __init__(self, array: Array, count: int) -> None:
        self._array = array
        self._read_as = _torch_compatible(array.dtype)
        self.shape = torch.Size((count, *array.shape[1:]))
        self.ndim = len(self.shape)
        self.dtype = torch.from_numpy(np.empty(0, self._read_as)).dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Rows(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, tuple):
            raise IndexError("Rows take an index on the first axis only: write x[a:b][:, c].")
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else self._positions(index)
        size = rows.size * math.prod(self.shape[1:]) * self.dtype.itemsize
        limits.check_memory("The batch", size, "Take fewer examples at once, or set --limit.")
        batch = np.ascontiguousarray(self._array[rows.ravel()], self._read_as)
        return torch.from_numpy(batch).reshape(*rows.shape, *self.shape[1:])

    def _positions(self, index: Any) -> np.ndarray:
        rows = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
        if rows.dtype == bool and rows.shape == (len(self),):
            return np.flatnonzero(rows)
        if rows.size and (rows.dtype.kind not in "iu" or not -len(self) <= int(rows.min()) <= rows.max() < len(self)):
            raise IndexError(f"{index} is no index into {len(self)} examples")
        return rows.astype(np.int64) % len(self)


def _torch_compatible(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "b":
        return np.dtype(np.float32)
    if dtype.kind == "u" and dtype.itemsize > 1:
        return np.dtype(np.int64)
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder("=")


@dataclass(frozen=True, eq=False)
class Examples(Dataset):
    """A map-style dataset. Images are channels first, and uint8 stays uint8."""

    x: Rows
    y: torch.Tensor | None
    classes: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    """What was assumed or skipped, for the user to read."""
    files: tuple[str, ...] | None = None
    """For images, the file of each example."""

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Any) -> Any:
        return self.x[index] if self.y is None else (self.x[index], self.y[index])

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Everything in memory, with uint8 scaled to [0, 1]."""
        if self.x.dtype != torch.uint8:
            return self.x[:], self.y
        limits.check_memory("The data", 5 * self.x.shape.numel(), "Set --limit.")
        return self.x[:].float().div_(255), self.y
