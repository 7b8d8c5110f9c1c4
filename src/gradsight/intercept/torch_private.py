"""Every private part of PyTorch that gradsight relies on. Check this file first when PyTorch is upgraded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch.vmap import _add_batch_dim, _remove_batch_dim, lazy_load_decompositions, vmap_increment_nesting
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HAS_WIDE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_WORTH_ONEDNN = 1 << 20  # multiplications


hidden_from_function_modes = torch._C.DisableTorchFunction


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the calls made inside from every function and dispatch mode."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def schema_of(operator: Any) -> Any:
    return operator._schema


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel that spells an ATen operator in simpler ones. Inference mode skips it before a mode is asked."""
    name = operator.name()
    if torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE):
        return lambda *args, **kwargs: operator._op_dk(_COMPOSITE, *args, **kwargs)
    return None


def transforms_are_active() -> bool:
    """Whether a ``torch.func`` transform is running."""
    return bool(torch._C._are_functorch_transforms_active())


def untracked_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """``left @ right`` for a matrix `right`, outside autograd. oneDNN uses AVX-512 on AMD's chips, and MKL does not."""
    if (
        _HAS_WIDE_ONEDNN
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[1] >= _WORTH_ONEDNN
        and min(right.shape) >= 16
        and torch.backends.mkldnn.enabled
        and not torch._C._len_torch_dispatch_stack()
    ):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def map_rows(function: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    """``torch.vmap(function)(rows)``, without the unpacking of nests that is a tenth of a small Jacobian's time."""
    lazy_load_decompositions()
    with vmap_increment_nesting(len(rows), "error") as level:
        return _remove_batch_dim(function(_add_batch_dim(rows, 0, level)), level, len(rows), 0)


def backward_hooks_of(owner: torch.nn.Module | torch.Tensor) -> list[Callable[..., Any]]:
    tables = (getattr(owner, name, None) or {} for name in ("_backward_hooks", "_backward_pre_hooks"))
    return [getattr(hook, "hook", hook) for table in tables for hook in table.values()]


@contextmanager
def around_custom_functions(wrapper: Callable[[Any, Callable[..., Any], tuple[Any, ...]], Any]) -> Iterator[None]:
    """Route ``Function.apply`` through ``wrapper(cls, apply, args)``. No mode sees that call.

    The base class is patched, not ``Function``, so that an ``apply`` that was bound earlier is caught too.
    """
    earlier = _SingleLevelFunction.__dict__.get("apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        inner = earlier.__get__(None, cls) if earlier else super(_SingleLevelFunction, cls).apply
        return inner(*args, **kwargs) if kwargs else wrapper(cls, inner, args)

    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if earlier:
            _SingleLevelFunction.apply = earlier  # type: ignore[attr-defined]
        else:
            del _SingleLevelFunction.apply  # type: ignore[attr-defined]
