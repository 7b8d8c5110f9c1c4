"""The helpers that generated code calls as ``rt``.

In reverse mode, whatever can change or be shared has a *shadow* that collects its gradient: an array has an array of
the same layout, a container has a container of shadows, and a number in a container has a `Cell`.

Higher orders transform these functions too, so those that handle gradients keep to the supported language.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from gradsight import ops
from gradsight.errors import GradsightError, GradsightWarning


class Cell(list):
    """The shadow of a value that cannot be updated in place. Its one element is the gradient so far."""


def refuse(message: str) -> NoReturn:
    raise GradsightError(message)


def is_mutable(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return True
    array_type = ops.array_type_of(x)
    return array_type is not None and array_type.mutable


def is_function(x: Any) -> bool:
    """``callable``, in code where a local function is held as its name, or as a tuple that starts with it."""
    name = x[0] if type(x) is tuple and x else x
    return callable(x) or (isinstance(name, str) and name.startswith("<") and name.endswith(">"))


def rebuilt(like: Any, items: list[Any]) -> Any:
    if isinstance(like, dict):
        return dict(zip(like, items, strict=True))
    if isinstance(like, tuple):
        return type(like)(*items) if hasattr(like, "_fields") else tuple(items)
    return items


def leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, list | tuple | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from leaves(item)
    else:
        yield x


def mapped(function: Any, x: Any) -> Any:
    """`function` of every leaf, in the structure of `x`."""
    if isinstance(x, defaultdict) and (make := x.default_factory) is not None:
        return defaultdict(lambda: mapped(function, make()), mapped(function, dict(x)))
    if isinstance(x, list | tuple | dict):
        return rebuilt(x, [mapped(function, item) for item in (x.values() if isinstance(x, dict) else x)])
    return function(x)


def _zero(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return np.zeros_like(x, None if x.dtype.kind == "f" else float)
    return 0.0 if ops.array_type_of(x) is None else ops.zeros_like(x)


def zeros(x: Any) -> Any:
    return mapped(_zero, x)


def shadow(x: Any) -> Any:
    return mapped(lambda leaf: _zero(leaf) if is_mutable(leaf) else Cell([_zero(leaf)]), x)


def total(shadow: Any) -> Any:
    """The gradient that a shadow holds."""
    if isinstance(shadow, Cell):
        return shadow[0]
    if isinstance(shadow, dict):
        return {key: total(shadow[key]) for key in shadow}
    if isinstance(shadow, list | tuple):
        return [total(item) for item in shadow]
    return shadow


def frozen(shadow: Any) -> Any:
    """The same cells and arrays, in containers that later changes to `shadow` leave alone."""
    if isinstance(shadow, dict):
        return {key: frozen(shadow[key]) for key in shadow}
    if isinstance(shadow, list | tuple) and not isinstance(shadow, Cell):
        return [frozen(item) for item in shadow]
    return shadow


def accumulate(shadow: Any, gradient: Any) -> None:
    if isinstance(shadow, Cell):
        shadow[0] = add(shadow[0], gradient)
    elif isinstance(shadow, dict):
        for key in shadow:
            accumulate(shadow[key], gradient[key])
    elif isinstance(shadow, list | tuple):
        for position in range(len(shadow)):
            accumulate(shadow[position], gradient[position])
    else:
        shadow[...] += gradient


def add(a: Any, b: Any) -> Any:
    return a + b if ops.array_type_of(a) is None or ops.array_type_of(b) is None else ops.add(a, b)


def add_at(gradient: Any, index: Any, part: Any) -> Any:
    """`gradient` with `part` added at `index`: in place, if it is an array of NumPy's."""
    if isinstance(gradient, np.ndarray):
        np.add.at(gradient, index, part)
        return gradient
    return add(gradient, ops.scatter(part, index, ops.shape(gradient)))


def accumulate_at(shadow: Any, index: Any, part: Any) -> None:
    if isinstance(shadow, np.ndarray):
        np.add.at(shadow, index, part)
    else:
        accumulate(shadow, ops.scatter(part, index, ops.shape(total(shadow))))


def replace(shadow: Any, gradient: Any) -> None:
    """Make `shadow` hold `gradient` in place of what it has collected."""
    if isinstance(shadow, Cell):
        shadow[0] = gradient
    elif isinstance(shadow, dict | list | tuple):
        for key in shadow if isinstance(shadow, dict) else range(len(shadow)):
            replace(shadow[key], gradient[key])
    else:
        shadow[...] = gradient


def duplicate(x: Any) -> Any:
    """A deep copy."""
    if isinstance(x, dict):
        return {key: duplicate(x[key]) for key in x}
    if isinstance(x, list | tuple):
        return rebuilt(x, [duplicate(item) for item in x])
    return ops.copy(x)


def buffer(values: Any, like: Any) -> Any:
    """`values` in memory of their own, laid out as `like` is, so that the same views can be taken of both."""
    if not is_mutable(like):
        return duplicate(values)
    result = zeros(like)
    result[...] = values
    return result


def is_part(item: Any, whole: Any) -> bool:
    """Whether `item` came out of `whole` without being copied."""
    return isinstance(whole, list | tuple | dict) or ops.shares_memory(item, whole)


def same_view(view: Any, whole: Any) -> Any:
    if not ops.shares_memory(view, whole):
        refuse("An array that is updated in place is viewed in a way that its derivative cannot follow. Copy it first.")
    return view


def last_writes(x: Any, index: Any) -> Any:
    """Which of the values assigned to ``x[index]`` stay there: of those written to one place, the last."""
    if not isinstance(x, np.ndarray):
        places = np.asarray(ops.numbered(ops.shape(x))[mapped(_as_numpy, index)])
        if np.unique(places).size < places.size:
            refuse("An assignment names one place twice, and this library does not say which value stays.")
        return True
    marks = np.empty(x.shape, np.intp)
    order = ops.numbered(np.shape(marks[index]))
    marks[index] = order
    return marks[index] == order


def _as_numpy(part: Any) -> Any:
    return part if ops.array_type_of(part) is None else np.array(part.tolist())


def unbroadcast(gradient: Any, shape: tuple[int, ...]) -> Any:
    return gradient if getattr(gradient, "shape", None) == shape else ops.unbroadcast(gradient, shape)


def vanishes(term: Any, seed: Any, slope: Any, value: Any, place: str) -> Any:
    """Where `term`, which is `seed` times `slope`, is NaN although one of the two is zero."""
    mask = np.isnan(term) & ((seed == 0) | (slope == 0))
    if np.any(mask & np.isfinite(value)):  # elsewhere the function has discarded the value, so zero is exact
        warnings.warn(
            f"A slope is infinite, as that of sqrt is at zero, and {place} multiplies it by zero. The product was "
            "taken as zero, which is right for the distance from a point to itself, but not for sqrt(x) ** 2.",
            GradsightWarning,
            stacklevel=3,
        )
    return mask


def defined(term: Any, seed: Any, slope: Any, value: Any, place: str) -> Any:
    return ops.where(vanishes(term, seed, slope, value, place), 0.0, term)[()]


def fitted(gradient: Any, like: Any) -> Any:
    """What a user's rule or hook gave, in the shape of `like`."""
    if isinstance(like, list | tuple | dict):
        return gradient
    return ops.unbroadcast(add(gradient, zeros(like)), ops.shape(like))


def sequence(x: Any) -> Any:
    """What a loop over `x` yields, as something that can be indexed."""
    return x if isinstance(x, list | tuple | np.ndarray | range) or ops.array_type_of(x) else list(x)


def positions(*sequences: Any) -> Iterator[int]:
    """0, 1, 2, ... for as long as every sequence, which may grow meanwhile, has an item."""
    position = 0
    while all(position < len(each) for each in sequences):
        yield position
        position += 1


def joins(a: Any, b: Any) -> bool:
    """Whether ``a + b`` or ``a * b`` makes a longer sequence."""
    kinds = [isinstance(x, list | tuple) for x in (a, b)]
    return all(kinds) or (any(kinds) and any(isinstance(x, int | np.integer) for x in (a, b)))


def numeric(x: Any) -> Any:
    if isinstance(x, list | tuple):
        refuse("`+` or `*` joined sequences of a type that was not known in advance. Wrap them in list(...).")
    return x


def check_container(x: Any) -> None:
    if type(x) not in (list, dict, defaultdict, Cell):
        refuse(f"Cannot follow a derivative through a {type(x).__name__}. Use a list or a dict.")


def check_writable(x: Any) -> None:
    if not is_mutable(x):
        refuse(f"Cannot follow a derivative that is written into a {type(x).__name__}. Use an array, a list or a dict.")
    if isinstance(x, np.ndarray) and x.dtype.kind != "f":
        refuse(
            f"A value with a derivative is written into an array of {x.dtype}, which loses it. Make the array float."
        )


def check_overlap(place: Any, value: Any, line: str) -> None:
    """NumPy assigns one vector to another without a copy, and may then read elements that it has just overwritten."""
    both = isinstance(place, np.ndarray) and isinstance(value, np.ndarray)
    if not both or place.ndim != 1 or value.size != place.size or value.strides[-1:] == place.strides:
        return
    if np.may_share_memory(place, value):  # rehearse on numbered elements, laid out the same way
        lows, highs = zip(*map(np.lib.array_utils.byte_bounds, (place, value)), strict=True)
        memory = np.empty(max(highs) - min(lows), np.uint8)
        a, b = (np.ndarray(x.shape, x.dtype, memory, x.ctypes.data - min(lows), x.strides) for x in (place, value))
        b[...] = numbers = np.arange(a.size, dtype=a.dtype)
        a[...] = b
        if (a != numbers).any():
            refuse(f"NumPy overwrites elements before it has read them in {line}. Assign a .copy() of the right side.")


def check_unread(readings: list[bool], message: str) -> None:
    if readings:
        refuse(message)
    readings.append(True)


def check_keywords(given: dict[str, Any], names: tuple[str, ...]) -> None:
    if given.keys() - set(names):
        raise TypeError(f"unexpected keyword arguments {sorted(given.keys() - set(names))}")


def check_apart(changed: Any, others: Any) -> None:
    """Arguments that the function updates are copied first, which would cut their ties to other arguments."""
    arrays = [leaf for leaf in leaves(changed) if is_mutable(leaf)]
    rest = [leaf for leaf in leaves(others) if is_mutable(leaf)]
    for position, a in enumerate(arrays):
        for b in (*arrays[:position], *rest):
            both = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
            if np.shares_memory(a, b) if both else ops.shares_memory(a, b):
                refuse("The function updates an array in place that shares memory with another input. Pass a copy.")


def check_ranks(**expected: tuple[Any, int]) -> None:
    for name, (value, rank) in expected.items():
        if getattr(value, "ndim", None if isinstance(value, list | tuple | dict) else 0) != rank:
            kind = f"an array of rank {rank}" if rank else "a number"
            refuse(f"This code was derived for {name} as {kind}. Derive it again.")


def _promoted(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub":
        return x if x.dtype.kind == "f" else x.astype(float)
    if isinstance(x, int | float):
        return float(x)
    if ops.array_type_of(x) is None or any(word in str(getattr(x, "dtype", "")) for word in ("int", "bool", "complex")):
        described = f"{type(x).__name__} of {x.dtype}" if hasattr(x, "dtype") else type(x).__name__
        refuse(
            f"Cannot differentiate with respect to a {described}. Pass real floating-point numbers, or change `wrt`."
        )
    return x


def floats(x: Any, nested: bool = False) -> Any:
    """An argument in `wrt`, with integers promoted."""
    if not nested and isinstance(x, list | tuple | dict):
        refuse(f"This code was derived for a number or an array, not a {type(x).__name__}. Derive it again.")
    return mapped(_promoted, x)


def conformed(given: Any, like: Any) -> Any:
    """A caller's tangent or cotangent, copied into the structure, shape and layout of the value that it belongs to."""
    if isinstance(like, list | tuple | dict):
        keys = like if isinstance(like, dict) else range(len(like))
        if not hasattr(given, "__len__") or len(given) != len(like):
            refuse(f"A tangent or cotangent must be a {type(like).__name__} of {len(like)} items, as its value is.")
        return rebuilt(like, [conformed(given[key], like[key]) for key in keys])
    if ops.shape(given) != ops.shape(like):
        refuse(f"A tangent or cotangent has shape {ops.shape(given)}, but its value has shape {ops.shape(like)}.")
    if is_mutable(like) and ops.array_type_of(like) is ops.array_type_of(given):
        return buffer(given, like)
    return _zero(like) + given


def seed(result: Any, scalar: bool) -> Any:
    """The cotangent that a gradient starts from."""
    if result is None:
        refuse("The function returns None, so it has no gradient.")
    if scalar and (isinstance(result, list | tuple | dict) or ops.shape(result) != ()):
        found = (
            f"a {type(result).__name__}" if isinstance(result, list | tuple | dict) else f"shape {ops.shape(result)}"
        )
        refuse(f"grad needs a scalar result, but the function returns {found}. Sum it, or use vjp or check_dims=False.")
    return mapped(lambda leaf: _zero(leaf) + 1.0, result)


def finished(derivative: Any, like: Any, copy: bool = True) -> Any:
    """A derivative as the caller gets it: in the structure and number format of `like`, and in memory of its own."""
    if isinstance(like, list | tuple | dict):
        keys = like if isinstance(like, dict) else range(len(like))
        return rebuilt(like, [finished(derivative[key], like[key]) for key in keys])
    if ops.array_type_of(like) is not None:
        return add(ops.zeros_like(like), derivative)
    if np.iscomplexobj(derivative) or np.iscomplexobj(like):
        refuse("The function computes with complex numbers, which are not supported.")
    if isinstance(like, np.ndarray):
        return np.array(derivative, like.dtype if like.dtype.kind == "f" else float, copy=copy or None)
    return type(like)(derivative) if isinstance(like, np.floating) else float(derivative)


def keys(container: dict[Any, Any]) -> list[Any]:
    return list(container.keys())


def indexable(x: Any) -> Any:
    return sequence(x)


def order(keys: list[Any], reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def place_of_extreme(keys: list[Any], largest: bool) -> int:
    return (max if largest else min)(range(len(keys)), key=keys.__getitem__)
