"""The labels stay true to the code that they describe."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.suites import faults, more_faults
from tests.suites.cifar import zoo as cifar
from tests.suites.fashion import zoo as fashion
from tests.suites.masked import controls, inputs, layers, slopes
from tests.suites.masked import zoo as masked

HERE = Path(__file__).parent


def labels(folder):
    return json.loads((HERE / folder / "expected.json").read_text())["models"]


@pytest.mark.parametrize(
    ("folder", "zoo", "modules"),
    [
        ("cifar", cifar.ZOO, [cifar]),
        ("fashion", fashion.ZOO, [fashion]),
        ("masked", masked.ZOO, [fashion, inputs, layers, slopes, controls]),
    ],
)
def test_every_culprit_of_a_model_is_in_its_source(folder, zoo, modules):
    source = "".join(map(inspect.getsource, modules))
    assert labels(folder).keys() == zoo.keys()
    assert not [text for label in labels(folder).values() for text in label["culprits"] if text not in source]


def test_every_faulty_function_has_a_culprit_in_its_source():
    for case in faults.CASES + more_faults.CASES:
        source = inspect.getsource(inspect.getmodule(case.fn)).split("\nCASES = ")[0]
        assert any(text in source for text in case.line_text) == (case.kind is not None), case.fn.__name__


@pytest.mark.parametrize(("folder", "zoo"), [("fashion", fashion.ZOO), ("masked", masked.ZOO)])
@torch.no_grad()
def test_fixed_models_have_their_clean_accuracy(folder, zoo):
    data = np.load(HERE / "fashion_test.npz")
    x, y = torch.from_numpy(data["x"]).float() / 255, torch.from_numpy(data["y"])
    for name, label in labels(folder).items():
        if not label["random"]:
            accuracy = 100 * (zoo[name]()(x).argmax(1) == y).float().mean().item()
            assert accuracy == pytest.approx(label["clean"], abs=0.6), name
