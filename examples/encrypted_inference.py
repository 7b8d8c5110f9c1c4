"""Classify Fashion-MNIST with a secret model and secret images, on two worker processes and a dealer.

python examples/encrypted_inference.py [FOLDER_OF_IDX_FILES] [--images N]
"""

import argparse
from pathlib import Path

import torch

import gradsight.chain as sy
from gradsight import demo
from gradsight.loading import load_data


@torch.no_grad()
def agreement(data: Path | None = None, count: int = 500) -> float:
    """The share of images on which the encrypted and the plain model name the same class."""
    images, labels = load_data(data or demo.TEST_FILE, limit=count).tensors()
    images, model = images.view(-1, 1, 28, 28), demo.trained_network()
    plain = model(images).argmax(1)
    sy.dry_run(model, images[:10])  # raises if a value would leave its range

    with sy.TorchHook(torch), sy.spawn_workers(["alice", "bob", "dealer"], timeout=300) as (alice, bob, dealer):
        model.fix_prec().share(alice, bob, crypto_provider=dealer)
        answers = []
        with sy.count_traffic() as traffic:
            for batch in images.split(100):
                logits = model(batch.fix_prec().share(alice, bob, crypto_provider=dealer))
                answers.append(logits.argmax(1).get().float_prec())  # only the class is opened

    encrypted = torch.cat(answers)
    agreed = float((encrypted == plain).float().mean())
    print(
        f"Accuracy: {(encrypted == labels).float().mean():.1%} encrypted, {(plain == labels).float().mean():.1%} plain"
    )
    print(f"They agree on {agreed:.2%} of {len(images)} images")
    print(f"{traffic.rounds} rounds, {traffic.bytes / 1e6:.0f} MB")
    return agreed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="by default, the sample that gradsight ships")
    parser.add_argument("--images", type=int, default=500)
    options = parser.parse_args()
    agreement(options.data, options.images)
