"""The module that gives a forward pass another gradient."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from gradsight.errors import GradsightError
from gradsight.intercept import Call, map_tensors, tensors_in
from gradsight.substitute.graft import graft, is_differentiated, is_real, is_tracked
from gradsight.substitute.opaque import run_detached, with_tensors
from gradsight.substitute.pullback import Tensors, stand_ins

_REMEDY = (
    "Give it a differentiable stand-in, BPDAWrapper(forward, forwardsub=...), "
    "or a gradient, BPDAWrapper(forward, backward=...)."
)


class BPDAWrapper(nn.Module):
    """A module whose output is exactly `forward`'s, with a gradient of your choice.

    Args:
        forward: any function or module of tensors. It may go through NumPy.
        forwardsub: a differentiable function of the same arguments, whose derivatives are used. Wins over `backward`.
        backward: ``backward(grad_output, x)``, which returns the gradient of `x`. With neither, it is the identity.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        forwardsub: Callable[..., Any] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        for name, given in (("forward", forward), ("forwardsub", forwardsub), ("backward", backward)):
            if not callable(given) and (given is not None or name == "forward"):
                raise GradsightError(
                    f"BPDAWrapper's {name} must be a function or a module, not {type(given).__name__}."
                )
        self.function = forward
        self.forwardsub = forwardsub
        self.backward = backward if forwardsub is None else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.function, args, kwargs)
        # Without forwardsub, parameters keep the forward pass's own gradient. With it, they would count twice.
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.forwardsub is None):
            result = run_detached(call)
        tracked = any(map(is_tracked, call.tensors()))
        if not tracked and not torch.is_grad_enabled() and all(type(x) is torch.Tensor for x in call.tensors()):
            return result
        values = [value for value in tensors_in(result) if is_real(value)]
        if not values and tracked:
            raise GradsightError(
                f"{self._name} returns no floating-point tensor, so no gradient can cross it. "
                "Wrap the conversion back to floats too, or end it with .float()."
            )
        if self.forwardsub is not None:
            substitutes = self._from_forwardsub(Call(self.forwardsub, args, kwargs), result, values)
            result = map_tensors(torch.Tensor.detach, result)
        elif self.backward is not None and values:
            substitutes = stand_ins(partial(self._pullback, call), call.tensors(), values)
        else:
            substitutes = self._identities([x for x in call.tensors() if is_real(x)], values)
        if not substitutes:
            return result
        supply = iter(substitutes)
        return map_tensors(lambda value: graft(value, next(supply)) if is_real(value) else value, result)

    @property
    def _name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)

    def _from_forwardsub(self, call: Call, result: Any, values: Tensors) -> Tensors:
        soft = call.map(torch.Tensor.clone).run()
        if isinstance(soft, dict) and isinstance(result, dict):
            soft = {key: soft[key] for key in result if key in soft}
        found, outputs = list(tensors_in(soft)), list(tensors_in(result))
        if len(found) == len(outputs):
            found = [tensor for tensor, output in zip(found, outputs, strict=True) if is_real(output)]
        if _shapes(found) != _shapes(values):
            raise GradsightError(
                f"{self._name} returns shapes {_shapes(values)}, and its forwardsub {_shapes(found)}. "
                "Make forwardsub return tensors of the same shapes, in the same order."
            )
        return found

    def _identities(self, inputs: Tensors, values: Tensors) -> Tensors:
        """Outputs pair with inputs in order. A lone output, or a lone input, pairs with all of the other side."""
        if len(values) == 1:
            sources = [[x for x in inputs if x.shape == values[0].shape]]
        else:
            paired = [*inputs] * len(values) if len(inputs) == 1 else inputs
            sources = [[x for x in paired[i : i + 1] if x.shape == value.shape] for i, value in enumerate(values)]
        used = {id(x) for group in sources for x in group}
        if all(sources) and not any(is_differentiated(x) for x in inputs if id(x) not in used):
            return [sum(group[1:], group[0]) for group in sources]
        if any(map(is_tracked, inputs)):
            raise GradsightError(
                f"{self._name} takes shapes {_shapes(inputs)} and returns {_shapes(values)}, "
                f"so its gradient cannot be the identity. {_REMEDY}"
            )
        return []

    def _pullback(self, call: Call, gradients: Tensors, inputs: Tensors) -> list[torch.Tensor | None]:
        returned = self._call_backward(with_tensors(call, inputs), gradients)
        pulled = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(pulled) == len(call.args) != len(inputs):  # one for each argument, as in a custom Function
            pulled = [g for g, arg in zip(pulled, call.args, strict=True) if isinstance(arg, torch.Tensor)]
        if len(pulled) != len(inputs) or not all(map(_fits, pulled, inputs)) or returned is None:
            found = [tuple(g.shape) if isinstance(g, torch.Tensor) else type(g).__name__ for g in pulled]
            raise GradsightError(
                f"The backward of {self._name} returned {found}. It should return a tensor shaped like each input: "
                f"{_shapes(inputs)}."
            )
        return pulled

    def _call_backward(self, call: Call, gradients: Tensors) -> Any:
        """Pass the forward arguments after the gradient, or as many of them as `backward` takes."""
        assert self.backward is not None
        gradient = _single(gradients)
        for args, kwargs in ((call.args, call.kwargs), (call.args, {})):
            if _accepts(self.backward, gradient, *args, **kwargs):
                return self.backward(gradient, *args, **kwargs)
        return self.backward(gradient, _single(call.tensors()))


def _single(tensors: Tensors) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _shapes(tensors: Tensors) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def _fits(gradient: Any, x: torch.Tensor) -> bool:
    """Whether autograd can take it for `x`, summing over axes along which `x` was broadcast."""
    if not isinstance(gradient, torch.Tensor):
        return gradient is None
    trailing = zip(reversed(x.shape), reversed(gradient.shape), strict=False)
    return gradient.ndim >= x.ndim and all(own in (1, given) for own, given in trailing)


def _accepts(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True
