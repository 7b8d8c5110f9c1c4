import sys

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def own_imports(tmp_path, monkeypatch):
    """Work in an empty folder, and forget the modules that a test loaded from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def x():
    return np.random.default_rng(0).integers(0, 256, (6, 3, 8, 10), dtype=np.uint8)


@pytest.fixture
def y():
    return np.array([2, 0, 1, 1, 0, 2])
