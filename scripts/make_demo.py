"""Make the files in src/gradsight/demo/files from Debian's dataset-fashion-mnist.

Usage: python scripts/make_demo.py [FOLDER_OF_IDX_FILES]
"""

import sys

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from gradsight import BPDAWrapper, demo
from gradsight.demo.defence import Defended
from gradsight.loading import load_data

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
EPOCHS, BATCH, ATTACK_STEPS = 4, 128, 3


def attack(model, x, y, eps):
    """A few steps of PGD from a random start."""
    low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    moved = torch.clamp(x + torch.empty_like(x).uniform_(-eps, eps), low, high)
    for _ in range(ATTACK_STEPS):
        (gradient,) = torch.autograd.grad(cross_entropy(model(moved.requires_grad_()), y), moved)
        moved = torch.clamp(moved.detach() + 0.75 * eps * gradient.sign(), low, high)
    return moved


def train(x, y):
    """Adversarial training (Madry et al., 2018), with a straight-through gradient across the defence."""
    torch.manual_seed(0)
    net = demo.network()
    model = torch.nn.Sequential(BPDAWrapper(Defended(net).squeeze), net)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(x)).split(BATCH)]
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=len(batches))
    for step, batch in enumerate(batches):
        eps = demo.EPS * min(1, 4 * step / len(batches))
        loss = cross_entropy(model(attack(model, x[batch], y[batch], eps)), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return net


def main(folder="/usr/share/datasets/fashion-mnist"):
    for split, count, file in [("test", 500, demo.TEST_FILE), ("train", 2000, demo.TRAIN_FILE)]:
        examples = load_data(folder, split=split, limit=count)
        np.savez_compressed(file, x=examples.x[:].numpy(), y=examples.y.numpy().astype(np.uint8), classes=CLASSES)
    net = train(*load_data(folder, split="train").tensors())
    save_file({name: weight.half() for name, weight in net.state_dict().items()}, demo.WEIGHTS_FILE)


if __name__ == "__main__":
    main(*sys.argv[1:])
