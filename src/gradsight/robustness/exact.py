"""The generated derivative of a NumPy stage, as a bridge. It is used only if it was seen to be that stage's."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradsight import ops
from gradsight.diagnosis.bridges import Span
from gradsight.diagnosis.locating.inquiry import Fault, Inquiry
from gradsight.diagnosis.subject import Subject
from gradsight.diagnosis.tape.graph import Key
from gradsight.diagnosis.tape.sweep import Bridge
from gradsight.intercept import Site
from gradsight.robustness.lifting import lift
from gradsight.rules import active_surrogate, surrogate

_ROUNDINGS = ("round", "floor", "ceil", "trunc")


def with_exact_bridges(inquiry: Inquiry, faults: list[Fault], spans: list[Span]) -> list[Span]:
    """`spans`, with the generated derivative first wherever the stage's source yields one."""
    keys = {value: key for key, value in inquiry.tape.batches().items()}
    exact: dict[Site, tuple[Bridge, ...]] = {}
    for fault in faults:
        entries = next((gap for gap in inquiry.gaps if gap[0].site == fault.facts.get("back")), [])
        if fault.cause == "exit" and len(fault.nodes) == len(entries) == 1:
            source, sink = keys.get(fault.nodes[0].inputs[0]), keys.get(entries[0].outputs[0])
            if source and sink:
                exact[entries[0].site] = _bridges(inquiry.subject, fault.site, entries[0].site, source, sink)
    return [replace(span, bridges=(*exact.get(span.site, ()), *span.bridges)) for span in spans]


@dataclass(frozen=True)
class _Pull:
    """The stage may have been lifted with its batch size in it, and is then always given that many `rows`."""

    derivative: Callable[..., Any]
    rows: int | None
    straight_through: bool

    def __call__(self, cotangent: Tensor, source: Tensor) -> Tensor:
        rows, parts = self.rows or len(source), []
        with ExitStack() as scope, np.errstate(all="ignore"):
            for name in _ROUNDINGS if self.straight_through else ():
                if active_surrogate(ops.named(name)) is None:
                    scope.enter_context(_STRAIGHT_THROUGH[name])
            for given, seed in zip(source.split(rows), cotangent.split(rows), strict=True):
                filled = torch.arange(rows, device=given.device) % len(given)
                pulled = self.derivative(given[filled].numpy(force=True), seed[filled].numpy(force=True))
                parts.append(torch.from_numpy(np.array(pulled))[: len(given)])
        return torch.cat(parts).to(cotangent)


def _identity(d: Any, y: Any, x: Any) -> Any:
    return d


_STRAIGHT_THROUGH = {name: surrogate(name)(_identity) for name in _ROUNDINGS}


def _bridges(subject: Subject, leaves: Site, returns: Site, source: Key, sink: Key) -> tuple[Bridge, ...]:
    from gradsight.source import vjp  # most audits have no NumPy stage, and need not load it

    tape = subject.tape_if_it_runs(subject.nearby(1))
    batches = tape.batches() if tape else {}
    if source not in batches or sink not in batches or not batches[source].is_float or not batches[sink].is_float:
        return ()
    given, wanted = batches[source].data.clone(), batches[sink].data
    seed = torch.randn(wanted.shape, generator=torch.Generator().manual_seed(0)).to(wanted)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stage = lift(subject, leaves, returns)
            if not _reproduces(stage, given, wanted):
                return ()
            rows = None if _reproduces(stage, given[1:], wanted[1:]) else len(given)
            pulls = [_Pull(vjp(stage), rows, straight_through) for straight_through in (False, True)]
            exact, through = (pull(seed, given).nan_to_num(0, 0, 0) for pull in pulls)
    except Exception:  # the source transformation refuses the stage, or it does not run apart from the model
        return ()
    name = "the generated derivative of the NumPy code"
    bridges = [Bridge(source, sink, pulls[0], name)] if exact.any() else []
    if not torch.equal(exact, through):
        bridges.append(Bridge(source, sink, pulls[1], f"{name}, straight through its rounding"))
    return tuple(bridges)


def _reproduces(stage: Callable[..., Any], given: Tensor, wanted: Tensor) -> bool:
    try:
        made = torch.as_tensor(np.array(stage(given.numpy(force=True).copy()))).to(wanted)
    except (ValueError, IndexError):
        return False
    return made.shape == wanted.shape and torch.allclose(made, wanted, rtol=1e-4, atol=1e-6)
