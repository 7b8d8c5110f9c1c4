"""The link that records what is done to a tensor."""

import logging
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

from torch import Size, Tensor

from gradsight.chain.link import Link
from gradsight.chain.notes import fresh_id
from gradsight.chain.wire import register
from gradsight.errors import GradsightError
from gradsight.intercept import Call, Site, current_site, map_tensors, tensors_in
from gradsight.intercept.site import Owner, owner_of

_DEFAULT = logging.getLogger("gradsight.chain")
_BACKWARD = Tensor.backward
_SIMPLE = (Tensor, int, float)
_record, _blank = tuple.__new__, object.__new__


class Record(NamedTuple):
    """One operation. A backward record has the forward line, and the shapes of the gradients that flow in and out."""

    direction: str
    op: str
    inputs: tuple[Size, ...]
    outputs: tuple[Size, ...]
    file: str
    line: int

    def __str__(self) -> str:
        inputs, outputs = (", ".join(str(tuple(shape)) for shape in shapes) for shapes in (self.inputs, self.outputs))
        return f"{self.direction} {self.op}: {inputs} -> {outputs or 'nothing'} at {Site(self.file, self.line)}"


class _Journal:
    """Where records go. A serialised link carries only `token`, by which it finds its journal again at home."""

    def __init__(self, sink: list[Record] | logging.Logger, token: int) -> None:
        self.sink, self.token = sink, token
        self.wanted: Callable[[int], object] = bool if isinstance(sink, list) else sink.isEnabledFor
        self.write: Callable[[Record], object] = sink.append if isinstance(sink, list) else partial(sink.info, "%s")


_JOURNALS: weakref.WeakValueDictionary[int, _Journal] = weakref.WeakValueDictionary()


@register
class LoggingTensor(Link):
    """Records each operation, forward and backward, to a list or a logger (by default ``gradsight.chain``, at INFO)."""

    def __init__(self, log: list[Record] | logging.Logger | None = None) -> None:
        if not (log is None or isinstance(log, (list, logging.Logger))):
            raise GradsightError(f"log must be a list or a logging.Logger, not a {type(log).__name__}.")
        self._journal = _Journal(_DEFAULT if log is None else log, fresh_id())
        _JOURNALS[self._journal.token] = self._journal

    @property
    def records(self) -> list[Record]:
        if not isinstance(self._journal.sink, list):
            raise GradsightError("This link writes to a logger. Use LoggingTensor(log=[]) to keep its records.")
        return self._journal.sink

    def apply(self, call: Call) -> Any:
        if len(call.args) == 2 and not call.kwargs and type(self) is LoggingTensor and call.func is not _BACKWARD:
            first, second = call.args
            if type(second) is LoggingTensor and second._journal is self._journal:
                second = second.child
            if first is self and type(self.child) is Tensor and type(second) in _SIMPLE:
                return self._apply_to_pair(call.func, second)
        journals = {id(link._journal.sink): link._journal for link in call.tensors(LoggingTensor)}
        if len(journals) == 1:
            return super().apply(call)
        everyone = self.like(self.child)
        everyone._journal = _Journal([], 0)
        everyone._journal.write = partial(_write_to_all, list(journals.values()))
        result = Link.apply(everyone, call)
        for link in tensors_in(result, LoggingTensor):
            if link._journal is everyone._journal:
                link._journal = self._journal
        return result

    def _apply_to_pair(self, func: Any, other: Any) -> Any:
        """The same as `handle`, without its searches, for the commonest call: on two plain operands."""
        tensor, journal = self.child, self._journal
        result = func(tensor, other)
        if journal.wanted(logging.INFO):
            inputs = (tensor.shape, other.shape) if type(other) is Tensor else (tensor.shape,)
            outputs = (result.shape,) if type(result) is Tensor else _shapes(result)
            record = _record(Record, ("forward", _name_of(func), inputs, outputs, *_caller()))
            journal.write(record)
            if type(result) is not Tensor or result.requires_grad:
                _watch_backward(journal, record, Call(func, (tensor, other), {}), result)
        if result is tensor:
            return self
        if type(result) is not Tensor:
            return map_tensors(self.like, result)
        link = _blank(LoggingTensor)
        link.child, link._journal = result, journal
        return link

    def handle(self, call: Call) -> Any:
        journal = self._journal
        if not journal.wanted(logging.INFO):
            return call.run()
        record = Record("forward", _name(call), _shapes((call.args, call.kwargs)), (), *current_site()[:2])
        if record.op == "backward":  # its own record goes before those of the pass
            journal.write(record)
            return call.run()
        result = call.run()
        record = record._replace(outputs=_shapes(result))
        journal.write(record)
        _watch_backward(journal, record, call, result)
        return result

    def state(self) -> dict[str, Any]:
        return {"journal": self._journal.token}

    @classmethod
    def revive(cls, state: dict[str, Any], child: Any) -> Self:
        link, token = super().revive({}, child), int(state["journal"])
        link._journal = _JOURNALS.get(token) or _Journal(_DEFAULT, token)
        return link


def _write_to_all(journals: list[_Journal], record: Record) -> None:
    for journal in journals:
        journal.write(record)


def _shapes(nest: Any) -> tuple[Size, ...]:
    return tuple([tensor.shape for tensor in tensors_in(nest)])


def _name(call: Call) -> str:
    return call.name + "_" * (call.in_place and not call.kwargs.get("inplace") and call.name != "setitem")


@lru_cache(maxsize=4096)
def _name_of(func: Callable[..., Any]) -> str:
    return _name(Call(func, (), {}))


def _caller() -> tuple[str, int]:
    """The line to blame, found without a search when the user's own line made the call."""
    try:
        frame = sys._getframe(5)  # above: _apply_to_pair, apply, route and the tensor's method
    except ValueError:
        return current_site()[:2]
    file = frame.f_code.co_filename
    return (file, frame.f_lineno) if owner_of(file) is Owner.USER else current_site()[:2]


def _watch_backward(journal: _Journal, forward: Record, call: Call, result: Any) -> None:
    """Record the operation again when a gradient passes back through it."""
    backward = forward._replace(direction="backward", inputs=forward.outputs, outputs=forward.inputs)
    written = call.args[0] if call.in_place else None
    outputs = [written] if written is not None else list(tensors_in(result))
    watched: list[Any] = []
    for output in outputs:
        node = output.grad_fn
        passed_through = output is not written and any(output is operand for operand in call.args)
        if node is None or passed_through or any(node is other for other in watched):
            continue
        watched.append(node)
        node.register_prehook(lambda _: journal.write(backward))
