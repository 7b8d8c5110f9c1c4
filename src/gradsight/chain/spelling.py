"""One spelling for each operation, for the links that implement operations themselves."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.errors import GradsightError
from gradsight.intercept import Call, current_site, map_tensors


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only move or copy the elements of their first argument, so they mean the same on any encoding.
MOVES = words(
    """view reshape flatten unflatten ravel squeeze unsqueeze permute transpose t swapaxes swapdims movedim moveaxis
    expand broadcast_to repeat tile repeat_interleave getitem select narrow index_select gather take take_along_dim
    flip fliplr flipud roll rot90 split split_with_sizes chunk tensor_split unbind unfold diagonal diag tril triu
    contiguous clone detach view_as reshape_as expand_as"""
)
JOINS = words("cat stack hstack vstack dstack column_stack")
COMPARISONS = words("lt le gt ge eq ne")
CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "bool": torch.bool,
}
_SHAPED_LIKE: dict[str, Any] = {"view_as": Tensor.view, "reshape_as": Tensor.reshape, "expand_as": Tensor.expand}
_SCALARS = (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__)
_NUMPY_WORDS = {"axis": "dim", "keepdims": "keepdim"}
_ALIASES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("truediv", "true_divide", "divide", "div"), torch.div),
    **dict.fromkeys(("concat", "concatenate"), torch.cat),
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "multiply": torch.mul,
    "subtract": torch.sub,
    "negative": torch.neg,
    "positive": torch.clone,
    "pos": torch.clone,
    "absolute": torch.abs,
    "clip": torch.clamp,
    "less": torch.lt,
    "less_equal": torch.le,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "not_equal": torch.ne,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "invert": torch.logical_not,
    "special_erf": torch.erf,
    "special_expit": torch.sigmoid,
    "special_softmax": torch.softmax,
    "special_log_softmax": torch.log_softmax,
    "zero": torch.zeros_like,
    "fill": torch.full_like,
}
_REFLECTED: dict[str, Callable[..., Any]] = {
    "radd": torch.add,
    "rsub": torch.sub,
    "rmul": torch.mul,
    "rdiv": torch.div,
    "rtruediv": torch.div,
    "rfloordiv": torch.floor_divide,
    "rmod": torch.remainder,
    "rpow": torch.pow,
    "rmatmul": torch.matmul,
}
_PLAIN = {name: getattr(torch, name) for name in (*COMPARISONS, "add", "sub", "mul", "pow", "matmul", "neg", "abs")}


def is_scalar_read(call: Call) -> bool:
    """Whether the call turns a tensor into Python values."""
    return call.func in _SCALARS or call.name in ("item", "tolist", "numpy", "array", "contains", "is_nonzero")


def target_of(call: Call) -> Any:
    """The operand that the call writes to, if any."""
    return call.args[0] if call.in_place else call.kwargs.get("out")


def cast_dtype(call: Call) -> torch.dtype | None:
    """The dtype that a call such as ``x.to(...)`` or ``x.float()`` asks for; None for any other call."""
    name = call.name
    if name in CASTS and call.func not in _SCALARS:
        return CASTS[name]
    if name not in ("to", "type_as", "cpu") and not (name == "type" and len(call.args) > 1):
        return None
    for wish in (*call.args[1:], *call.kwargs.values()):
        dtype = getattr(wish, "dtype", wish)
        if isinstance(dtype, torch.dtype):
            return dtype
    return call.args[0].dtype


def refusal_on_shares(call: Call) -> GradsightError:
    if is_scalar_read(call):
        return GradsightError(
            f"Cannot read or branch on a secret ({current_site()}). Use torch.where, or open it with .get()."
        )
    return GradsightError(
        f"{call.name} is not supported on secret shares ({current_site()}). "
        "Write it with simpler operations, or run it before share() or after get()."
    )


def canonical(call: Call) -> Call:
    """The same computation out of place, under PyTorch's main name for it, with its operands in order."""
    func, name, args = call.func, call.name, call.args
    kwargs = {_NUMPY_WORDS.get(key, key): value for key, value in call.kwargs.items() if key not in ("inplace", "out")}
    args, kwargs = map_tensors(np.generic.item, (args, kwargs), np.generic)  # PyTorch takes these as plain numbers
    for position, keys in enumerate((("input", "tensors"), ("other", "exponent"))):
        for key in keys:
            if len(args) == position and key in kwargs:
                args = (*args, kwargs.pop(key))
    if name in _REFLECTED:
        func, args = _REFLECTED[name], (args[1], args[0])
    elif name in _SHAPED_LIKE:
        func, args = _SHAPED_LIKE[name], (args[0], args[1].shape)
    elif name in _ALIASES or name in _PLAIN:
        func = _ALIASES.get(name) or _PLAIN[name]
    elif func is Tensor.where and len(args) > 1:
        func, args = torch.where, (args[1], args[0], *args[2:])
    elif call.in_place and "inplace" not in call.kwargs and name not in ("copy", "setitem"):
        func = getattr(Tensor, name, None) or getattr(F, name, None)  # type: ignore[assignment]
        if func is None:
            raise GradsightError(f"{name}_ cannot run on this chain. Compute the values, then copy_ them in.")
    if func in (torch.add, torch.sub):
        alpha = kwargs.pop("alpha", 1)
        if len(args) == 3:  # the old add(alpha, other)
            args, alpha = (args[0], args[2]), args[1]
        if not (isinstance(alpha, (int, float)) and alpha == 1):
            args = (args[0], args[1] * alpha)
    return Call(func, args, kwargs)
