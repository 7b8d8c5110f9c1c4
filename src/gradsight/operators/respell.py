"""Operations spelt out in plainer ones, because PyTorch's higher derivatives of them are wrong (norms) or missing.

Each function takes the arguments of its namesake in PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradsight.intercept import Call


def _standardise(x: Tensor, dims: list[int], eps: float, *, centre: bool = True) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # squares overflow in half precision
    if centre:
        wide = wide - wide.mean(dims, keepdim=True)
    return (wide * (wide.square().mean(dims, keepdim=True) + eps).rsqrt()).to(x.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _by_channel(values: Tensor | None, x: Tensor) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


def _last(shape: int | Sequence[int]) -> list[int]:
    return list(range(-1 if isinstance(shape, int) else -len(shape), 0))


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_standardise(input, _last(normalized_shape), eps), weight, bias)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _affine(_standardise(input, _last(normalized_shape), eps, centre=False), weight, None)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1)).flatten(2)
    standard = _standardise(groups, [2], eps).reshape(input.shape)
    return _affine(standard, _by_channel(weight, input), _by_channel(bias, input))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    across_batch: bool = True,
) -> Tensor:
    if training:
        standard = _standardise(input, [0] * across_batch + list(range(2, input.ndim)), eps)
    else:
        standard = (input - _by_channel(running_mean, input)) * (_by_channel(running_var, input) + eps).rsqrt()
    return _affine(standard, _by_channel(weight, input), _by_channel(bias, input))


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    return _batch_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps, False)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return functional.relu6(input + 3) / 6


def _floor_divide(input: Tensor, other: Tensor | float) -> Tensor:
    return torch.div(input, other, rounding_mode="floor")


SPELT_OUT: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    functional.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    torch.cdist: _cdist,
    functional.hardsigmoid: _hardsigmoid,
    **dict.fromkeys((torch.floor_divide, Tensor.floor_divide, Tensor.__floordiv__), _floor_divide),
}


def uses_batch_statistics(call: Call) -> bool:
    return call.func is functional.batch_norm and bool(call.kwargs.get("training"))
