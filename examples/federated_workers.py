"""Train a classifier on Fashion-MNIST images that two worker processes keep private, and compare with local training.

Run it with: python examples/federated_workers.py
"""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import gradsight.chain as sy
from gradsight import demo

BATCH = 100


def step(model, optimiser, images, labels):
    optimiser.zero_grad()
    F.cross_entropy(model(images), labels).backward()
    optimiser.step()


def train_on_workers(model, workers, epochs):
    datasets = [sy.BaseDataset(worker.search("#x")[0], worker.search("#y")[0]) for worker in workers]
    loader = sy.FederatedDataLoader(sy.FederatedDataset(datasets), BATCH)
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    model.send(workers[0])
    for _ in range(epochs):
        for images, labels in loader:
            step(model.move(images.location), optimiser, images, labels)  # the model goes to the data
    model.get()


def train_here(model, images, labels, epochs):
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for batch in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            step(model, optimiser, *batch)


def main(epochs=5):
    torch.manual_seed(0)
    images, labels = demo.train_data().tensors()
    remote = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    local = copy.deepcopy(remote)
    with tempfile.TemporaryDirectory() as folder:
        arguments = {}
        for name, other, x, y in zip(("bob", "alice"), ("alice", "bob"), images.chunk(2), labels.chunk(2), strict=True):
            file = Path(folder) / f"{name}.npz"
            np.savez(file, x=x.numpy(), y=y.numpy())
            # The weights derive from the private images, so each owner names who may take them.
            arguments[name] = ["--private", file, "--reader", "me", "--reader", other]
        with sy.TorchHook(torch), sy.spawn_workers(arguments, timeout=120) as workers:
            train_on_workers(remote, workers, epochs)
    train_here(local, images, labels, epochs)

    images, labels = demo.test_data().tensors()
    accuracies = [(model(images).argmax(1) == labels).float().mean().item() for model in (remote, local)]
    print("Test accuracy: {:.1%} trained on two workers, {:.1%} trained here".format(*accuracies))
    return accuracies


if __name__ == "__main__":
    main()
