"""The link that records what is done to a tensor."""

import logging
import sys
import weakref
from typing import Any, NamedTuple, Self

from torch import Size, Tensor

from gradsight.chain.link import Link
from gradsight.chain.notes import fresh_id
from gradsight.chain.wire import register
from gradsight.errors import GradsightError
from gradsight.intercept import Call, Site, current_site, tensors_in
from gradsight.intercept.site import Owner, owner_of

_DEFAULT = logging.getLogger("gradsight.chain")
_NAMES: dict[Any, str] = {}
_record = tuple.__new__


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
        return f"{self.direction} {self.op}: {inputs} -> {outputs} at {Site(self.file, self.line)}"


class _Journal:
    """Where records go. A serialised link carries only `token`, by which it finds its journal again at home."""

    def __init__(self, sink: list[Record] | logging.Logger, token: int) -> None:
        self.sink, self.token = sink, token
        self.write = sink.append if isinstance(sink, list) else lambda record: sink.info("%s", record)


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

    def handle(self, call: Call) -> Any:
        journal = self._journal
        sink = journal.sink
        if not isinstance(sink, list) and not sink.isEnabledFor(logging.INFO):
            return call.func(*call.args, **call.kwargs)
        func, args = call.func, call.args
        if len(args) == 2 and type(args[0]) is type(args[1]) is Tensor and not call.kwargs:  # the common case, quickly
            inputs: tuple[Size, ...] = (args[0].shape, args[1].shape)
        else:
            inputs = _shapes((args, call.kwargs))
        name = _NAMES.get(func) or _name(call)
        file, line = _caller()
        if name == "backward":  # its own record goes before those of the pass
            journal.write(Record("forward", name, inputs, (), file, line))
            return call.run()
        result = func(*args, **call.kwargs)
        plain = type(result) is Tensor
        record = _record(Record, ("forward", name, inputs, (result.shape,) if plain else _shapes(result), file, line))
        journal.write(record)
        if not plain or result.requires_grad:
            _watch_backward(journal, record, call, result)
        return result

    def state(self) -> dict[str, Any]:
        return {"journal": self._journal.token}

    @classmethod
    def revive(cls, state: dict[str, Any], child: Any) -> Self:
        link, token = super().revive({}, child), int(state["journal"])
        link._journal = _JOURNALS.get(token) or _Journal(_DEFAULT, token)
        return link


def _shapes(nest: Any) -> tuple[Size, ...]:
    return tuple([tensor.shape for tensor in tensors_in(nest)])


def _name(call: Call) -> str:
    name = call.name + "_" * (call.in_place and not call.kwargs.get("inplace") and call.name != "setitem")
    if len(_NAMES) < 4096:
        _NAMES[call.func] = name
    return name


def _caller() -> tuple[str, int]:
    """The line to blame, found without a search when the user's own line made the call."""
    frame = sys._getframe(5)  # above: handle, apply, route and the tensor's method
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
