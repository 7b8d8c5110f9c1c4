"""Federated averaging on Fashion-MNIST. Three workers train on private data, and only their average model is revealed.

python examples/secure_aggregation.py [FOLDER_OF_IDX_FILES] [--rounds N]
"""

import argparse
import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradsight.chain as sy
from gradsight import GradsightError, demo
from gradsight.loading import load_data

NAMES = ("alice", "bob", "carol")


def trained_at(worker: sy.VirtualWorker, model: nn.Module) -> nn.Module:
    """A copy of `model` after one epoch on the worker's data. It stays on the worker."""
    local = copy.deepcopy(model).send(worker)
    optimizer = torch.optim.SGD(local.parameters(), lr=0.1)
    (images,), (labels,) = worker.search("#images"), worker.search("#labels")
    for start in range(0, len(images), 50):
        optimizer.zero_grad()
        F.cross_entropy(local(images[start : start + 50]), labels[start : start + 50]).backward()
        optimizer.step()
    return local


def data_owner(name: str, images: Tensor, labels: Tensor) -> sy.VirtualWorker:
    policy = sy.Policy(share_with=NAMES, reveal="averages")
    return sy.VirtualWorker(id=name, private=[images.tag("#images"), labels.tag("#labels")], policy=policy)


def accuracy(data: Path | None = None, rounds: int = 8) -> float:
    """The test accuracy of the last average."""
    images, labels = load_data(data or demo.TRAIN_FILE, split="train").tensors()
    test_images, test_labels = load_data(data or demo.TEST_FILE).tensors()
    images, test_images = (images - 0.3) / 0.35, (test_images - 0.3) / 0.35
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    with sy.TorchHook(torch):
        workers = list(map(data_owner, NAMES, images.chunk(3), labels.chunk(3)))
        sizes = [len(part) for part in labels.chunk(3)]
        for number in range(1, rounds + 1):
            updates = [trained_at(worker, model) for worker in workers]
            model.load_state_dict(sy.secure_average(updates, weights=sizes))
            correct = float((model(test_images).argmax(1) == test_labels).float().mean())
            print(f"Round {number}: test accuracy {correct:.1%}")
        try:
            updates[0].get()
        except GradsightError as refusal:
            print(f"A single update stays where it is. {refusal}")
    return correct


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="by default, the sample that gradsight ships")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    accuracy(options.data, options.rounds)
