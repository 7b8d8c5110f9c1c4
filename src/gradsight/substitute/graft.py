"""One tensor's numbers with another's derivatives."""

import torch
from torch.autograd import forward_ad


def substitute(value: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
    """Exactly `value`, with the derivatives of `stand_in` in every order and mode."""
    return graft(value.detach(), stand_in)


def graft(value: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
    """Exactly `value`, with the derivatives of `stand_in` added to its own.

    Plain arithmetic, because a custom Function gives zero under nested forward mode.
    """
    stand_in = stand_in.to(value.device, value.dtype)
    zero = stand_in.detach() - stand_in
    zero.detach().nan_to_num_(0.0)  # inf - inf; writing through the alias leaves the derivative alone
    return value - zero  # adding would turn -0.0 into 0.0


def is_real(tensor: torch.Tensor) -> bool:
    """Whether it can have a derivative."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a ``torch.func`` transform wraps it."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor) is not tensor


def tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its tangent, if the innermost differentiation is in forward mode."""
    try:
        return forward_ad.unpack_dual(tensor).tangent
    except RuntimeError:  # vmap is innermost
        return None


def is_differentiated(tensor: torch.Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or tangent_of(tensor) is not None


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether a derivative with respect to it may be asked for, perhaps by an outer transform."""
    return is_differentiated(tensor) or is_transformed(tensor)
