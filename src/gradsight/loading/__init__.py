"""Read the code, models, weights and data that the commands name.

Names load on first use, so that `load_object` needs no PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradsight.loading.code import load_object
    from gradsight.loading.data import load_data
    from gradsight.loading.examples import Examples, Rows
    from gradsight.loading.loaded import LoadedModel
    from gradsight.loading.models import load_model
    from gradsight.loading.normalization import Normalized, parse_normalize
    from gradsight.loading.weights import load_weights

__all__ = [
    "Examples",
    "LoadedModel",
    "Normalized",
    "Rows",
    "load_data",
    "load_model",
    "load_object",
    "load_weights",
    "parse_normalize",
]

_HOMES = {
    "Examples": "examples",
    "LoadedModel": "loaded",
    "Normalized": "normalization",
    "Rows": "examples",
    "load_data": "data",
    "load_model": "models",
    "load_object": "code",
    "load_weights": "weights",
    "parse_normalize": "normalization",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
