"""A NumPy function as a PyTorch operation, whose backward pass is its generated derivative."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gradsight.errors import GradsightError
from gradsight.source.api import vjp


def _pullback(function: Callable[..., Any], wrt: tuple[int, ...], count: int) -> Callable[..., Any]:
    """A function of the arguments and then one cotangent for each of `count` results (0 for a lone array)."""
    derivative = vjp(function, wrt)
    if count == 0:
        return derivative

    def packed(values: tuple[Any, ...], count: int = count) -> Any:  # as a default, it is known to the next order
        return derivative(*values[:-count], values[-count:])

    return lambda *values: packed(values)


@functools.cache
def _operation() -> Any:
    import torch

    def as_numpy(value: Any) -> Any:
        return value.detach().cpu().numpy().copy() if isinstance(value, torch.Tensor) else value

    class NumPyFunction(torch.autograd.Function):
        """The backward pass is another such operation, so it can be differentiated in turn."""

        @staticmethod
        def forward(ctx: Any, function: Any, pullbacks: Any, *args: Any) -> Any:
            tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
            result = function(*map(as_numpy, args))
            ctx.count = len(result) if isinstance(result, tuple) else 0
            ctx.function, ctx.pullbacks, ctx.scope = function, pullbacks, contextvars.copy_context()
            ctx.others = {i: arg for i, arg in enumerate(args) if not isinstance(arg, torch.Tensor)}
            ctx.save_for_backward(*tensors)
            device = tensors[0].device if tensors else None
            outputs = [torch.from_numpy(np.array(x, order="C")).to(device) for x in (result if ctx.count else [result])]
            return tuple(outputs) if ctx.count else outputs[0]

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            needed = ctx.needs_input_grad[2:]
            saved = iter(ctx.saved_tensors)
            args = [ctx.others[i] if i in ctx.others else next(saved) for i in range(len(needed))]
            wrt = tuple(i for i, needs in enumerate(needed) if needs)
            pullback = ctx.pullbacks(ctx.function, wrt, ctx.count)
            # The surrogates that count are those in scope during the forward pass.
            gradients = ctx.scope.copy().run(NumPyFunction.apply, pullback, ctx.pullbacks, *args, *cotangents)
            found = dict(zip(wrt, gradients if len(wrt) > 1 else [gradients], strict=True))
            return None, None, *(found.get(i) for i in range(len(needed)))

    return NumPyFunction


def as_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of NumPy arrays a differentiable function of tensors.

    Its code is derived in the first backward pass, which raises GradsightError if the function is unsupported.
    """
    if not callable(function):
        raise GradsightError(f"Expected a function of NumPy arrays, not a {type(function).__name__}.")
    pullbacks = functools.lru_cache(maxsize=32)(_pullback)

    @functools.wraps(function, updated=())
    def operation(*args: Any, **named: Any) -> Any:
        if named:
            bound = inspect.signature(function).bind(*args, **named)
            bound.apply_defaults()
            if any(getattr(value, "requires_grad", False) for value in bound.kwargs.values()):
                raise GradsightError("A tensor that requires a gradient cannot be a keyword-only argument.")
            target = functools.partial(function, **bound.kwargs) if bound.kwargs else function
            return _operation().apply(target, pullbacks, *bound.args)
        return _operation().apply(function, pullbacks, *args)

    return operation
