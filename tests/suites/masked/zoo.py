"""Further Fashion-MNIST classifiers. Input: float N x 1 x 28 x 28 in [0, 1]. ZOO maps a name to its builder."""

import sys
from pathlib import Path

# This file may be loaded by its path, from outside the `tests` package.
sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from tests.suites.masked import controls, inputs, layers, slopes

ZOO = {build.__name__: build for module in (inputs, layers, slopes, controls) for build in module.MODELS}
