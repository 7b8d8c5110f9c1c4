"""Random draws whose parameters have derivatives: the same numbers are drawn, and then scaled and shifted."""

from typing import Any

import numpy as np

from gradsight.ops import Array
from gradsight.source.library.python import METHODS
from gradsight.source.library.table import equivalent


def _size(size: Any, a: Array, b: Array) -> Any:
    return np.broadcast_shapes(np.shape(a), np.shape(b)) or None if size is None else size


def normal(generator: Any, loc: Array = 0.0, scale: Array = 1.0, size: Any = None) -> Array:
    return np.add(loc, np.multiply(scale, generator.standard_normal(_size(size, loc, scale))))


def uniform(generator: Any, low: Array = 0.0, high: Array = 1.0, size: Any = None) -> Array:
    return np.add(low, np.subtract(high, low) * generator.random(_size(size, low, high)))


METHODS |= {"normal": normal, "uniform": uniform}
equivalent(np.random.normal)(lambda *args, **named: normal(np.random, *args, **named))
equivalent(np.random.uniform)(lambda *args, **named: uniform(np.random, *args, **named))
