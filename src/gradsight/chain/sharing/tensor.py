"""The link that stands for a secret-shared tensor."""

from typing import Any, Self

import torch
from torch import Tensor

from gradsight import mpc
from gradsight.chain.fixed import FixedPrecisionTensor
from gradsight.chain.fixed.arithmetic import result_dtype
from gradsight.chain.link import Link, bottom
from gradsight.chain.pointer import PointerTensor
from gradsight.chain.sharing.group import Group
from gradsight.chain.sharing.shares import Operand, Shares
from gradsight.chain.sharing.steps import NON_LINEAR, STEPS, WRITES
from gradsight.chain.spelling import canonical, is_scalar_read, target_of, words
from gradsight.chain.workers.handle import Worker
from gradsight.errors import GradsightError
from gradsight.intercept import Call, current_site, map_tensors, tensors_in

MULTIPLYING = NON_LINEAR | words("mul div matmul linear conv2d prod")
_CPU = torch.device("cpu")


class AdditiveSharingTensor(Link):
    """Integers modulo 2^64, split so that only all the parties together could tell them. Made by ``.share()``."""

    rank = 10
    behind_pointer = False

    def __init__(self, shares: Shares) -> None:
        self.shares = shares

    shape = property(lambda self: self.shares.shape)
    dtype = property(lambda self: torch.int64)
    device = property(lambda self: _CPU)
    locations = property(lambda self: list(self.shares.group.parties))
    crypto_provider = property(lambda self: self.shares.group.dealer)

    def describe(self) -> str:
        return f"[AdditiveSharingTensor | {self.shares.group.describe()}]"

    def over(self, child: Any) -> Self:
        raise GradsightError("Shares are the last link of a chain. Use x.fix_prec().share(...).")

    def get(self) -> Any:  # type: ignore[override]
        """The opened integers. The shares stay usable."""
        if self.behind_pointer:  # code written for PySyft fetches the handle with this call, and must not open data
            return AdditiveSharingTensor(self.shares)
        return self.shares.group.open(self.shares)

    def truncate(self, divisor: int) -> "AdditiveSharingTensor":
        return _integer_step("truncate", (self, divisor), {})

    def apply(self, call: Call) -> Any:
        """Answer a call on the integers themselves."""
        if is_scalar_read(call):
            raise GradsightError(
                f"Cannot read or branch on a secret ({current_site()}). Use torch.where, or open it with .get()."
            )
        target, plain = target_of(call), canonical(call)
        if plain.name not in STEPS:
            raise GradsightError(f"{plain.name} is not supported on secret shares ({current_site()}).")
        if target is not None and not isinstance(target, AdditiveSharingTensor):
            raise GradsightError(f"Cannot write a secret into a plain tensor ({current_site()}). Write x = x + y.")
        if plain.name in WRITES:
            _integer_step(plain.name, plain.args[: 2 + (plain.name == "setitem")], {})
            return target
        result = _integer_step(plain.name, plain.args, plain.kwargs)
        if target is not None and result.shape != target.shape:
            raise GradsightError(f"{call.name} cannot change the shape of shares in place ({current_site()}).")
        return result if target is None else target.copy_(result)

    def evaluate(self, call: Call) -> Any:
        """Answer a call on fixed-point tensors over shares in one step, if the parties have a protocol for it."""
        self.shares.group.preview(call)
        name, fixed = call.name, call.tensors(FixedPrecisionTensor)[0]
        if name not in mpc.OPERATIONS:
            return NotImplemented
        if name in MULTIPLYING and fixed.unit > mpc.LARGEST_UNIT:
            raise GradsightError(
                f"{name} on shares has no room at a precision finer than 2**-24 ({current_site()}). "
                "Lower precision_fractional."
            )
        kwargs = dict(call.kwargs)
        asked = kwargs.pop("dtype", None)
        args, kwargs = map_tensors(_fixed_operand, (call.args, kwargs), FixedPrecisionTensor)
        result = _reordered(name, args, kwargs, fixed.unit) or _step(name, args, kwargs, fixed.unit)
        floating = result_dtype(fixed, *call.tensors((Tensor, Link)), 1.0)  # type: ignore[arg-type]

        def typed(part: Operand) -> FixedPrecisionTensor:
            dtype = torch.bool if part.is_bit else floating if part.scale > 1 else torch.int64
            link = fixed.typed(AdditiveSharingTensor(part.shares), dtype)
            return link if asked is None else link.to(asked)

        return _named(name, map_tensors(typed, result, Operand))


def _fixed_operand(fixed: FixedPrecisionTensor) -> Operand | Tensor:
    if isinstance(fixed.child, AdditiveSharingTensor):
        return Operand(fixed.child.shares, fixed.scale, fixed.dtype is torch.bool)
    return bottom(fixed.values())


def _reordered(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], unit: int) -> Operand | None:
    """ReLU is put off, so that max pooling, with which it commutes, can go first."""
    x = args[0] if args else None
    if not isinstance(x, Operand) or x.shares.group.dealer is None:
        return None
    if name == "max_pool2d" and x.shares.before_relu is not None and not kwargs.get("return_indices"):
        x = _step(name, (x.shares.before_relu, *args[1:]), kwargs, unit)
    elif name != "relu":
        return None
    return x._replace(shares=Shares.relu_of(x))


def _named(name: str, result: Any) -> Any:
    return getattr(torch.return_types, name)(result) if name in ("max", "min") and type(result) is tuple else result


def _integer_step(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_tensors(lambda link: Operand(link.shares), (args, kwargs), AdditiveSharingTensor)
    result = _step(name, args, kwargs, 1)
    return _named(name, map_tensors(lambda part: AdditiveSharingTensor(part.shares), result, Operand))


def _step(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], unit: int) -> Any:
    for other in tensors_in((args, kwargs), Link):
        raise GradsightError(f"Cannot mix shares with a {type(other).__name__} in {name} ({current_site()}).")
    groups = [operand.shares.group for operand in tensors_in((args, kwargs), Operand)]
    group = next((group for group in groups if group.dealer), groups[0])
    for other in groups:
        if other is not group and other.parties != group.parties:
            raise GradsightError(
                f"{name} mixes shares held by ({groups[0].describe()}) and by ({groups[-1].describe()}) "
                f"({current_site()}). Share both among the same parties."
            )
    kwargs = {"x" if key == "input" else key: value for key, value in kwargs.items()}
    return group.step(name, *map_tensors(Tensor.detach, (args, kwargs)), unit)


def share(
    integers: Tensor, workers: tuple[Worker, ...], crypto_provider: Worker | None, encoding: dict[str, Any] | None
) -> AdditiveSharingTensor:
    if encoding is not None and integers.numel() and max(-int(integers.min()), int(integers.max())) >= 2**61:
        limit = mpc.Ranges(encoding["base"] ** encoding["precision_fractional"]).value
        raise GradsightError(
            f"Shares hold magnitudes below {limit:.3g} at this precision ({current_site()}). Scale the values down."
        )
    return AdditiveSharingTensor(Group.of(workers, crypto_provider).share(integers))


def share_remote(
    pointer: PointerTensor, workers: tuple[Worker, ...], crypto_provider: Worker | None
) -> AdditiveSharingTensor:
    link = AdditiveSharingTensor(Group.of(workers, crypto_provider).share_remote(pointer))
    link.behind_pointer = True
    return link
