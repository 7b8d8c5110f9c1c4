"""The operations on PyTorch's tensors. This module loads when an operation first meets one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from gradsight.ops.array_types import register_array_type
from gradsight.ops.elementwise import OPERATORS
from gradsight.ops.images import Pair, interior, padded_shape, window_slices
from gradsight.ops.layout import Shape
from gradsight.ops.reductions import Axis, axes_of

_SAME_NAME = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh sqrt "
    "square reciprocal abs sign round floor ceil trunc fmod erf erfc rsqrt sigmoid relu where reshape broadcast_to "
    "ravel swapaxes moveaxis"
)


def _on_tensors(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    def run(a: Any, b: Any) -> Tensor:
        like = a if isinstance(a, Tensor) else b
        a, b = (
            x if isinstance(x, Tensor) else torch.as_tensor(x, dtype=like.dtype, device=like.device) for x in (a, b)
        )
        return function(a, b)

    return run


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
        axes = axes_of(tuple(x.shape), axis)
        return function(x, axes, keepdims) if axes else x  # to PyTorch, no axes means all of them

    return run


def _scatter(x: Tensor, index: Any, shape: Shape) -> Tensor:
    parts = index if isinstance(index, tuple) else (index,)
    total = x.new_zeros(shape)
    if all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
        total[index] = x
        return total
    places = torch.arange(total.numel(), device=x.device).reshape(shape)[index]
    return total.reshape(-1).index_add(0, places.reshape(-1), x.reshape(-1)).reshape(shape)


def _windows(x: Tensor, kernel: Pair, stride: Pair, padding: Pair, fill: float) -> Tensor:
    if any(padding):
        x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]), value=fill)
    return torch.stack([x[index] for index in window_slices(tuple(x.shape), kernel, stride)])


def _unwindows(x: Tensor, shape: Shape, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
    padded = padded_shape(shape, padding)
    pieces = [_scatter(x[place], index, padded) for place, index in enumerate(window_slices(padded, kernel, stride))]
    return sum(pieces[1:], pieces[0])[interior(shape, padding)]


def _shares_memory(a: Any, b: Any) -> bool:
    both = isinstance(a, Tensor) and isinstance(b, Tensor)
    return both and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


OPERATIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: getattr(functional, name) for name in ("softplus", "silu", "gelu", "elu", "leaky_relu")},
    **{name: _on_tensors(getattr(torch, name)) for name in ("maximum", "minimum", "arctan2", "hypot", "logaddexp")},
    **{name: getattr(torch.linalg, name) for name in ("inv", "solve", "det", "cholesky", "eigvalsh")},
    "clip": torch.clamp,
    "keep": lambda x, condition: x * condition,
    "indicator": lambda condition, like: torch.ones_like(like) * condition,
    "asarray": lambda x: x,
    "copy": torch.clone,
    "copy_as": lambda x, order: x.clone(),
    "cast_like": lambda x, like: torch.as_tensor(x, dtype=like.dtype, device=like.device).clone(),
    "scatter": _scatter,
    "expand_dims": torch.unsqueeze,
    "squeeze": lambda x, axis: x.squeeze() if axis is None else x.squeeze(axis),
    "transpose": lambda x, axes: x.permute(tuple(reversed(range(x.ndim))) if axes is None else axes),
    "flip": lambda x, axis: x.flip(axes_of(tuple(x.shape), axis)),
    "roll": lambda x, shift, axis: torch.roll(x, shift, () if axis is None else axis),
    "tril": lambda x, k: torch.tril(x, k),
    "triu": lambda x, k: torch.triu(x, k),
    "concatenate": lambda arrays, axis: torch.cat(list(arrays), axis),
    "stack": lambda arrays, axis: torch.stack(list(arrays), axis),
    "unstack": lambda x, axis: list(x.unbind(axis)),
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "cumsum": lambda x, axis: x.reshape(-1).cumsum(0) if axis is None else x.cumsum(axis),
    "softmax": lambda x, axis: torch.softmax(x, axis),
    "log_softmax": lambda x, axis: torch.log_softmax(x, axis),
    "contract": torch.einsum,
    "identity_like": lambda x: torch.eye(x.shape[-1], dtype=x.dtype, device=x.device),
    "conv2d": functional.conv2d,
    "conv2d_input": lambda d, weight, shape, *options: grad.conv2d_input(shape, weight, d, *options),
    "conv2d_weight": lambda d, x, shape, *options: grad.conv2d_weight(x, shape, d, *options),
    "windows": _windows,
    "unwindows": _unwindows,
    "avg_pool2d": lambda x, kernel, stride, padding: functional.avg_pool2d(x, kernel, stride, padding),
    "max_pool2d": lambda x, kernel, stride, padding: functional.max_pool2d(x, kernel, stride, padding),
}
_CONSTANT = "zeros_like ones_like empty_like rand_like randn_like argmax argmin argsort numel isnan isinf isfinite"

register_array_type(
    Tensor,
    shape=lambda x: tuple(x.shape),
    zeros_like=torch.zeros_like,
    add=OPERATORS["add"],
    shares_memory=_shares_memory,
    non_differentiable=[*(getattr(torch, name) for name in _CONSTANT.split()), "detach", "dim", "numel", "new_zeros"],
    operations=OPERATIONS,
)
