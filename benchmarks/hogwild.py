"""The peer of the training benchmarks: the usual Hogwild loop, which augments one image at a time through Pillow."""

import multiprocessing
import random
import time

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch.utils.data import DataLoader, Dataset


class PerImage(Dataset):
    """What torchvision's RandomCrop, RandomHorizontalFlip, ColorJitter and ToTensor do to an RGB image."""

    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.images, self.labels = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.fromarray(self.images[index])
        left, top = random.randint(0, 8), random.randint(0, 8)
        image = ImageOps.expand(image, 4).crop((left, top, left + image.width, top + image.height))
        if random.random() < 0.5:
            image = ImageOps.mirror(image)
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(random.uniform(0.9, 1.1))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255), self.labels[index]


def samples_per_second(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> float:
    """Two workers, each on half of the data. The first epoch warms up and is not counted."""
    context = multiprocessing.get_context("fork")
    rates = context.SimpleQueue()

    def work(half: int) -> None:
        torch.set_num_threads(1)
        loader = DataLoader(PerImage(images[half::2], labels[half::2]), batch_size=128, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
        for epoch in range(epochs):
            if epoch == 1:
                start = time.perf_counter()
            for inputs, targets in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
        rates.put((epochs - 1) * len(labels[half::2]) / (time.perf_counter() - start))

    model.share_memory()
    return sum(in_two_processes(work, rates))


def in_two_processes(work, results) -> list[float]:
    """Run ``work(0)`` and ``work(1)`` side by side. Each puts one number in ``results``."""
    processes = [multiprocessing.get_context("fork").Process(target=work, args=(half,)) for half in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("A benchmark process failed.")
    return [results.get() for _ in processes]
