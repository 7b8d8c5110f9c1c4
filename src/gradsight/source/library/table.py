"""What is known about library functions: which are operations, which are made of them, and which are constant."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from types import FunctionType
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from gradsight import ops
from gradsight.ops.array_types import array_types
from gradsight.rules import EXACT
from gradsight.source import ir
from gradsight.source.namespace import Namespace
from gradsight.source.reading import is_library, package_of

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    op: ops.Op | None = None  # the operation that the function is, if a call fits the operation's parameters
    equivalent: FunctionType | None = None  # the same function, written in the supported language
    eager: bool = False  # use the equivalent even where no derivative passes, to see what it changes
    early: bool = False  # inline it as soon as it is met, before any types are known
    constant: bool = False  # its result carries no derivative
    result: str = "unknown"  # a word that `analysis.results.described` knows
    foldable: bool = False  # with constant arguments, it is called while the code is derived


class Effects(NamedTuple):
    constant: bool
    result: str
    mutated: list[ir.Atom]
    aliases: bool


UNLISTED = Entry()
ENTRIES: dict[Any, Entry] = {}
_PLUGINS = {"torch": "pytorch", "tensorflow": "tensorflow", "scipy.special": "special", "scipy.linalg": "linalg"}
_VIEWS = """array asarray asanyarray ascontiguousarray asfortranarray atleast_1d atleast_2d atleast_3d split
array_split hsplit vsplit dsplit unstack reshape ravel squeeze diag diagonal rot90 flip flipud fliplr broadcast_arrays
real imag require sliding_window_view as_strided trim_zeros nditer rollaxis matrix_transpose transpose einsum
frombuffer from_numpy as_tensor view T mT flat astype numpy detach data permute unsqueeze expand flatten contiguous to
t"""
_MUTATORS = "shuffle copyto put place putmask put_along_axis fill_diagonal at setitem setattr resize itemset"
_MUTATING_METHODS = f"{_MUTATORS} sort fill partition remove"
_CONSTANT_METHODS = {
    **dict.fromkeys(("size", "index", "count", "nbytes", "itemsize", "numel"), "int"),
    **dict.fromkeys(("dtype", "device", "format"), "other"),
    **dict.fromkeys(("argmax", "argmin"), "position"),
    **dict.fromkeys(("any", "all", "searchsorted"), "array"),
    **dict.fromkeys(("keys", "nonzero", "argpartition", "flags", "strides", "is_integer", "tobytes"), "unknown"),
    **dict.fromkeys(("info", "debug", "warning", "error", "write"), "effect"),
    **{"shape": "shape", "ndim": "ndim", "argsort": "order"},
}


def unsupported(what: str) -> NoReturn:
    """In an equivalent: refuse, naming the user's line, if this is reached."""
    raise NotImplementedError(what)


def describe(*functions: Any, **changes: Any) -> None:
    for function in functions:
        ENTRIES[function] = replace(ENTRIES.get(function, UNLISTED), **changes)


def equivalent(*functions: Any, **details: Any) -> Callable[[Function], Function]:
    """Declare that the decorated function computes what `functions` do, so that they are differentiated through it."""

    def register(definition: Function) -> Function:
        describe(*functions, equivalent=definition, **details)
        EXACT.revision += 1
        return definition

    return register


def _hashable(value: Any) -> bool:
    return type(value).__hash__ is not None


def _load_plugins(packages: set[str]) -> None:
    for module, plugin in _PLUGINS.items():
        if module.partition(".")[0] in packages and module in sys.modules:
            import_module(f"{__package__}.{plugin}")


def entry_for(function: Any, namespace: Namespace) -> Entry:
    if isinstance(function, ops.Op):
        foldable = ops.Trait.STEP in function.traits and function in (ops.contract_back, ops.inverse_permutation)
        return Entry(op=function, foldable=foldable)
    if not callable(function) and not hasattr(function, "__objclass__"):
        return UNLISTED
    package = package_of(function)
    _load_plugins({package, "scipy"})  # SciPy's ufuncs do not name their package
    if package in ("torch", "tensorflow"):
        namespace.foreign.append(sys.modules[package].Tensor)
    if not _hashable(function):
        return UNLISTED
    if any(function is each for array_type in array_types() for each in array_type.non_differentiable):
        return Entry(constant=True)
    return ENTRIES.get(function, UNLISTED)


def template_for(function: Any, mode: str) -> Any:
    """A user's rule for `function`, or for the operation that it is."""
    if not EXACT.templates or not _hashable(function):
        return None
    return EXACT.templates.get((function, mode))


def array_method(name: str, namespace: Namespace) -> Any:
    """The table's key for a method or attribute of arrays."""
    _load_plugins({package_of(kind) for kind in namespace.foreign})
    for kind in (*namespace.foreign, np.ndarray):
        method = getattr(kind, name, None)
        if method is not None:  # a tensor's var or repeat is not NumPy's, so the first that has the name decides
            return method if _hashable(method) and method in ENTRIES else None
    return None


def makes_complex(function: Any) -> bool:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    return "fft" in module and name.endswith(("fft", "fft2", "fftn"))


def advice(name: str) -> str:
    return (
        f"Register a rule:\n    @source.adjoint({name})  # or @source.tangent_, for forward mode\n"
        f"    def rule(y, x):\n        d[x] = ... d[y] ...\nThe call is in"
    )


def effects_of(call: ir.Call, namespace: Namespace) -> Effects:
    """What a call that is not looked into may do."""
    out = [atom for name, atom in call.named.items() if name == "out" and atom is not ir.NONE]
    if call.method:
        return _method_effects(call, out)
    function = call.function
    entry, name = entry_for(function, namespace), getattr(function, "__name__", "")
    if entry.constant and not out:
        return Effects(True, entry.result, [], False)
    if function is None or not (entry is not UNLISTED or is_library(function) or hasattr(function, "inlined")):
        return Effects(False, "unknown", [*call.args[1:], *namespace.captured], True)
    package = package_of(function)
    surplus = call.positional[function.nin :] if isinstance(function, np.ufunc) else []
    writes = (
        name in _MUTATORS.split()
        or package in ("heapq", "_heapq", "_bisect")
        or (package == "torch" and name[-1] == "_")
    )
    writes |= package == "_operator" and name in ("iand", "ior", "ixor", "ilshift", "irshift")
    mutated = [*out, *surplus, *(call.positional[:1] if writes or function is next else ())]
    computes = package in ("numpy", "scipy", "math", "torch", "tensorflow") or hasattr(function, "inlined")
    if name == "array":
        return Effects(False, entry.result, mutated, "copy" in call.keywords)
    if makes_complex(function) and not name.startswith(("irfft", "hfft")) and not mutated:
        return Effects(False, "complex", [], False)
    aliases = name in _VIEWS.split() or bool(mutated) if computes else entry.result == "unknown"
    return Effects(False, "unknown" if mutated else entry.result, mutated, aliases)


def _method_effects(call: ir.Call, out: list[ir.Atom]) -> Effects:
    name = call.method
    if name in _CONSTANT_METHODS and not out:
        return Effects(True, _CONSTANT_METHODS[name], [], False)
    if any(name in array_type.non_differentiable for array_type in array_types()):
        return Effects(True, "unknown", [], False)
    if hasattr(np.random.Generator, name) and name not in ("shuffle", "permuted") and not out:
        return Effects(False, "random", [], False)
    reads = (
        call.attribute or name in ("get", "items", "values", "copy") or hasattr(np.ndarray, name) or hasattr(str, name)
    )
    if name in _MUTATING_METHODS.split() or not reads or out:
        return Effects(False, "unknown", call.args, True)
    return Effects(False, "unknown", [], name in _VIEWS.split() or name == "copy" or not hasattr(np.ndarray, name))


def draws_or_writes(call: ir.Call) -> bool:
    """Whether a call must be kept even if its result is not used: it may draw random numbers, or write a file."""
    function = call.function
    if call.method or (_hashable(function) and function in ENTRIES):
        return False
    module = f"{getattr(function, '__module__', '')} {type(getattr(function, '__self__', None)).__module__}"
    return (
        "random" in module
        or "rand" in getattr(function, "__name__", "")
        or package_of(function) not in ("numpy", "_operator")
    )
