"""Train on Fashion-MNIST while images, labels and weights stay secret-shared, and compare with plain training.

python examples/encrypted_training.py [FOLDER_OF_IDX_FILES] [--epochs N]
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradsight.chain as sy
from gradsight import demo
from gradsight.loading import load_data


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, hide: Callable[[Tensor], Tensor]) -> None:
    """The same loop serves plain tensors and shares."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * -(-len(images) // 100))
    order = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        for batch in torch.randperm(len(images), generator=order).split(100):
            optimizer.zero_grad()
            F.cross_entropy(model(hide(images[batch])), hide(labels[batch])).backward()
            optimizer.step()
            schedule.step()


def accuracies(data: Path | None = None, epochs: int = 3) -> tuple[float, float]:
    """Test accuracy after encrypted and after plain training, from the same start and the same batches."""
    images, labels = load_data(data or demo.TRAIN_FILE, split="train").tensors()
    test_images, test_labels = load_data(data or demo.TEST_FILE).tensors()
    images, test_images = (images - 0.3) / 0.35, (test_images - 0.3) / 0.35
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    encrypted = copy.deepcopy(plain)
    train(plain, images, labels, epochs, hide=lambda x: x)

    with sy.TorchHook(torch) as hook, sy.count_traffic() as traffic:
        alice, bob, dealer = (sy.VirtualWorker(hook, id=name) for name in ("alice", "bob", "dealer"))
        encrypted.fix_prec().share(alice, bob, crypto_provider=dealer, requires_grad=True)
        train(encrypted, images, labels, epochs, hide=lambda x: x.fix_prec().share(alice, bob, crypto_provider=dealer))
        encrypted.get().float_prec()

    ours, theirs = (float((model(test_images).argmax(1) == test_labels).float().mean()) for model in (encrypted, plain))
    print(f"Test accuracy: {ours:.1%} after encrypted training, {theirs:.1%} after plain training")
    print(f"{traffic.rounds} rounds, {traffic.bytes / 1e6:.0f} MB")
    return ours, theirs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="by default, the sample that gradsight ships")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    accuracies(options.data, options.epochs)
