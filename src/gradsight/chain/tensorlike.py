"""The face that links and wrappers share: a tensor's operators and methods, and what follows from shape and dtype."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

Route = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_SHIFTS = ("lshift", "rshift")
_OTHER_OPERATORS = (
    *("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem", "setitem", "contains"),
    *("bool", "int", "float", "index", "complex", "array"),
)


class TensorLike:
    """Needs `shape`, `dtype` and `device`. `install_methods` gives a subclass the rest of a tensor's methods."""

    shape: Any
    dtype: Any
    device: Any
    layout = torch.strided
    is_sparse = is_sparse_csr = is_nested = is_quantized = is_mkldnn = retains_grad = False

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __hash__(self) -> int:
        return id(self)  # as for a plain tensor, so that an optimiser finds its state after a parameter is sent

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def T(self) -> Any:
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Any:
        return self.transpose(-2, -1)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    ndimension = dim
    nelement = numel

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))  # type: ignore[index]

    def __reversed__(self) -> Any:
        return self.flip(0)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)


def install_methods(kind: type, route: Route) -> None:
    """Send each operator and public method of ``torch.Tensor`` that `kind` does not define through `route`."""

    def direct(func: Callable[..., Any]) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            return route(func, args, kwargs)

        return method

    def reflected(func: Callable[..., Any], mirror: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, other: Any) -> Any:
            if isinstance(other, (Tensor, TensorLike)):
                return route(func, (other, self), {})
            return route(mirror, (self, other), {})

        return method

    names = [name for name in dir(Tensor) if not name.startswith("_")]
    names += [f"__{name}__" for name in _OTHER_OPERATORS]
    names += [f"__{prefix}{name}__" for prefix in ("", "i") for name in (*_ARITHMETIC, *_SHIFTS)]
    for name in names:
        func = getattr(Tensor, name, None)
        if callable(func) and name not in vars(kind) and name not in vars(TensorLike):
            setattr(kind, name, direct(func))
    for name in (*_ARITHMETIC, *_SHIFTS):
        setattr(kind, f"__r{name}__", reflected(getattr(Tensor, f"__{name}__"), getattr(Tensor, f"__r{name}__")))
