"""A defended classifier and Fashion-MNIST images that ship with the package. Credit is in ``files/NOTICE``."""

from pathlib import Path

from torch import nn

from gradsight.demo.defence import Defended, network
from gradsight.loading import Examples, load_data, load_weights

__all__ = [
    "EPS",
    "MODEL",
    "TEST_FILE",
    "TRAIN_FILE",
    "model",
    "network",
    "test_data",
    "train_data",
    "trained_network",
]

EPS = 0.1
MODEL = "gradsight.demo:model"
TEST_FILE = Path(__file__).with_name("files") / "test.npz"
TRAIN_FILE = TEST_FILE.with_name("train.npz")
WEIGHTS_FILE = TEST_FILE.with_name("weights.safetensors")


def trained_network() -> nn.Sequential:
    """The adversarially trained net, without its defence."""
    net = network()
    load_weights(net, WEIGHTS_FILE)
    return net.eval()


def model() -> Defended:
    """The trained net behind the bit-depth reduction that masks its gradient."""
    return Defended(trained_network()).eval()


def test_data() -> Examples:
    """The first 500 test images."""
    return load_data(TEST_FILE)


def train_data() -> Examples:
    """The first 2,000 training images."""
    return load_data(TRAIN_FILE)
