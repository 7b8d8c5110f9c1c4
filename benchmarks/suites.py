"""The labelled classifiers of ``tests/suites``, with their images."""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.harness import cifar_file

FOLDER = Path(__file__).parents[1] / "tests" / "suites"


class Suite(NamedTuple):
    zoo: dict[str, Callable[[], torch.nn.Module]]
    labels: dict[str, dict[str, Any]]
    x: torch.Tensor
    y: torch.Tensor
    eps: float

    @torch.no_grad()
    def accuracy(self, name: str, inputs: torch.Tensor) -> float:
        """In percent, on a model built afresh. An input outside the threat model is an error."""
        if (inputs - self.x).abs().max() > self.eps + 1e-6 or inputs.min() < 0 or inputs.max() > 1:
            raise ValueError(f"An input for {name} left the threat model.")
        model, draws = self.zoo[name](), 50 if self.labels[name]["random"] else 1
        return 100 * float(np.mean([(model(inputs).argmax(1) == self.y).double().mean() for _ in range(draws)]))


def load_suite(name: str) -> Suite | None:
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    file = cifar_file("test") if name == "cifar" else FOLDER / expected["data"]
    if file is None:
        return None
    x, y = (torch.from_numpy(np.load(file)[key][: expected["examples"]]) for key in "xy")
    return Suite(
        importlib.import_module(f"tests.suites.{name}.zoo").ZOO, expected["models"], x / 255, y, expected["eps"]
    )
