"""Compiling generated code with numba."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gradsight import ops
from gradsight.errors import GradsightError
from gradsight.source import runtime


@functools.cache
def _numba() -> Any:
    """numba, taught the helpers that generated code calls in loops over numbers and arrays."""
    try:
        import numba
        from numba.extending import overload
    except ImportError as error:
        raise GradsightError("jit=True needs numba: pip install 'gradsight[numba]'.") from error

    @overload(runtime.unbroadcast)
    def unbroadcast(gradient, shape):  # type: ignore[no-untyped-def]
        def summed(gradient, shape):  # type: ignore[no-untyped-def]
            total = np.zeros(shape, gradient.dtype)
            if gradient.size == total.size:
                return total + gradient.copy().reshape(shape)
            places = np.broadcast_to(np.arange(total.size).reshape(shape), gradient.shape)
            flat = total.reshape(-1)
            for place, value in zip(places.flat, gradient.flat):  # noqa: B905
                flat[place] += value
            return total

        return summed

    @overload(runtime.buffer)
    def buffer(values, like):  # type: ignore[no-untyped-def]
        return lambda values, like: np.zeros_like(like) + values

    def duplicate(x):  # type: ignore[no-untyped-def]
        return (lambda x: x.copy()) if isinstance(x, numba.types.Array) else None

    overload(runtime.duplicate)(duplicate)
    overload(ops.copy)(duplicate)

    @overload(runtime.check_writable)
    def check_writable(x):  # type: ignore[no-untyped-def]
        floats = isinstance(x, numba.types.Array) and isinstance(x.dtype, numba.types.Float)
        return (lambda x: None) if floats else None

    @overload(runtime.zeros)
    def zeros(x):  # type: ignore[no-untyped-def]
        return (lambda x: np.zeros(x.shape)) if isinstance(x, numba.types.Array) else (lambda x: 0.0)

    @overload(ops.count)
    def count(shape, axis):  # type: ignore[no-untyped-def]
        if isinstance(axis, numba.types.NoneType):
            return lambda shape, axis: np.prod(np.array(shape))
        return lambda shape, axis: shape[axis]

    @overload(ops.unreduce)
    def unreduce(x, shape, axis, keepdims):  # type: ignore[no-untyped-def]
        # Where `keepdims` is true, the writer has spelled a broadcast instead.
        return lambda x, shape, axis, keepdims: np.broadcast_to(np.expand_dims(x, axis), shape)

    overload(runtime.check_overlap)(lambda place, value, line: lambda place, value, line: None)  # numba copies
    overload(ops.norm)(lambda x: lambda x: np.sqrt(np.sum(x * x)))
    overload(ops.indicator)(lambda condition, like: lambda condition, like: 1.0 * condition)
    overload(ops.keep)(lambda x, condition: lambda x, condition: np.where(condition, x, 0.0))
    return numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under numba. Where numba refuses it, the error says why."""
    numba = _numba()
    dispatcher = numba.njit(function, error_model="numpy", boundscheck=True)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        try:
            return dispatcher(*args)
        except (numba.core.errors.NumbaError, NotImplementedError) as error:
            lines = [line for line in re.sub(r"\x1b\[\d*m", "", str(error)).splitlines() if line.strip()]
            reason = "\n    ".join(lines[1:12] or lines)
            raise GradsightError(
                f"numba cannot compile {function.__name__}:\n    {reason}\n"
                "It takes loops over numbers and NumPy arrays, and part of NumPy. Simplify that line, or use jit=False."
            ) from error

    return run
