"""Calls that optimisers and ``torch.nn.init`` make on a user's behalf, as calls that every link understands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FOREACH = "_foreach_"
INITIALISERS = frozenset(
    getattr(torch.nn.init, f"{name}_") for name in ("uniform", "normal", "constant", "kaiming_uniform")
)
_SINGLE: dict[str, Callable[..., Any]] = {
    "maximum": torch.clamp_min,  # these four also take a number
    "minimum": torch.clamp_max,
    "maximum_": Tensor.clamp_min_,
    "minimum_": Tensor.clamp_max_,
    "pow": torch.pow,  # whose base may be a number
    "norm": torch.linalg.vector_norm,
    "powsum": lambda x, ord=2, dtype=None: (x.to(dtype or x.dtype).abs() ** ord).sum(),
}


def unroll(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run ``torch._foreach_NAME`` one tensor at a time. Each list gives its next item, and the rest is repeated."""
    name = name.removeprefix(FOREACH)
    if name.startswith("addc"):  # the factor, which a method takes only as `value`
        (factor,) = (*args[3:], *kwargs.values()) or (1,)
        args, kwargs = args[:3], {"value": factor.tolist() if isinstance(factor, Tensor) else factor}
    single = _SINGLE.get(name) or getattr(Tensor, name)
    lengths = {len(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, (list, tuple))}
    if len(lengths) != 1:
        raise RuntimeError(f"The lists given to {FOREACH}{name} must have one length, not {sorted(lengths)}.")
    results = [
        single(*(_item(arg, place) for arg in args), **{key: _item(arg, place) for key, arg in kwargs.items()})
        for place in range(lengths.pop())
    ]
    return args[0] if name.endswith("_") else tuple(results)


def _item(arg: Any, place: int) -> Any:
    return arg[place] if isinstance(arg, (list, tuple)) else arg


@torch.no_grad()
def initialise(func: Callable[..., Tensor], top: Any, tensor: Any, **options: Any) -> Any:
    """Draw the values here, so that the caller's seed holds, and write them to the chain whose first link is `top`."""
    values = func(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), **options)
    tensor.copy_(top.constant(values))
    return tensor
