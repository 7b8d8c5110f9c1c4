"""Data sets that lie on several workers, and batches from them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from gradsight.chain import verbs
from gradsight.chain.conversions import check_workers
from gradsight.chain.link import bottom
from gradsight.chain.workers.handle import Worker
from gradsight.errors import GradsightError


class BaseDataset:
    """Examples and their targets, here or on one worker."""

    def __init__(self, data: Tensor, targets: Tensor) -> None:
        if len(data) != len(targets):
            raise GradsightError(f"There are {len(data)} examples but {len(targets)} targets.")
        places = [getattr(bottom(tensor), "location", None) for tensor in (data, targets)]
        if places[0] != places[1]:
            data_at, targets_at = (f"on {place.id!r}" if place else "here" for place in places)
            raise GradsightError(f"The examples are {data_at} but the targets are {targets_at}.")
        self.data, self.targets = data, targets

    @property
    def location(self) -> Worker | None:
        return getattr(bottom(self.data), "location", None)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        if isinstance(index, (int, np.integer)) and not -len(self) <= index < len(self):
            raise IndexError(index)
        return self.data[index], self.targets[index]

    def send(self, worker: Worker) -> Self:
        self.data, self.targets = verbs.send(self.data, worker), verbs.send(self.targets, worker)
        return self

    def get(self) -> Self:
        self.data, self.targets = verbs.get(self.data, keep=True), verbs.get(self.targets, keep=True)
        return self

    def federate(self, workers: Sequence[Worker]) -> "FederatedDataset":
        return federate(self, workers)


class FederatedDataset:
    """One data set for each worker, looked up by the worker's id."""

    def __init__(self, datasets: Iterable[BaseDataset]) -> None:
        self.datasets: dict[str, BaseDataset] = {}
        for dataset in datasets:
            if dataset.location is None:
                raise GradsightError("Each data set must be on a worker: BaseDataset(x, y).send(bob).")
            if self.datasets.setdefault(dataset.location.id, dataset) is not dataset:
                raise GradsightError(f"Two data sets are on {dataset.location.id!r}. Join them with torch.cat.")

    @property
    def workers(self) -> list[str]:
        return list(self.datasets)

    def __getitem__(self, worker: str | Worker) -> BaseDataset:
        return self.datasets[worker.id if isinstance(worker, Worker) else worker]

    def __len__(self) -> int:
        return sum(map(len, self.datasets.values()))

    def __repr__(self) -> str:
        return f"FederatedDataset({', '.join(f'{name}: {len(part)}' for name, part in self.datasets.items())})"


def federate(dataset: Any, workers: Sequence[Worker]) -> FederatedDataset:
    """Split any local data set of (example, target) pairs in order, and send each worker one part."""
    check_workers(*workers)
    if len(dataset) < len(workers):
        raise GradsightError(f"{len(dataset)} examples are too few for {len(workers)} workers.")
    parts = torch.arange(len(dataset)).tensor_split(len(workers))
    return FederatedDataset(
        BaseDataset(*default_collate([dataset[row] for row in rows.tolist()])).send(worker)
        for worker, rows in zip(workers, parts, strict=True)
    )


class FederatedDataLoader:
    """Batches of pointers, each from one worker. The workers come one after another, or in turn with `interleave`."""

    def __init__(
        self,
        federated_dataset: FederatedDataset,
        batch_size: int = 8,
        shuffle: bool = False,
        drop_last: bool = False,
        *,
        interleave: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        if not isinstance(federated_dataset, FederatedDataset):
            raise GradsightError("FederatedDataLoader takes a FederatedDataset, such as sy.federate(data, workers).")
        if not isinstance(batch_size, (int, np.integer)) or batch_size < 1:
            raise GradsightError(f"batch_size must be a whole number from 1, not {batch_size!r}.")
        self.federated_dataset, self.batch_size, self.shuffle = federated_dataset, int(batch_size), shuffle
        self.drop_last, self.interleave, self.generator = drop_last, interleave, generator

    def _batches(self, dataset: BaseDataset) -> int:
        return (math.floor if self.drop_last else math.ceil)(len(dataset) / self.batch_size)

    def __len__(self) -> int:
        return sum(map(self._batches, self.federated_dataset.datasets.values()))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        plan = []
        for dataset in self.federated_dataset.datasets.values():
            order = (
                torch.randperm(len(dataset), generator=self.generator) if self.shuffle else torch.arange(len(dataset))
            )
            batches = order.split(self.batch_size)[: self._batches(dataset)]
            plan += [(number / len(batches), dataset, rows) for number, rows in enumerate(batches)]
        if self.interleave:
            plan.sort(key=lambda step: step[0])
        return (dataset[rows] for _, dataset, rows in plan)
