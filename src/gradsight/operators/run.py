"""One run of the user's model, from which an operator takes its derivatives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsight.intercept import tensors_in
from gradsight.operators.arguments import Model, check_model
from gradsight.operators.graph import Survey, survey
from gradsight.operators.tape import ACTING, Tape


@contextmanager
def differentiating() -> Iterator[bool]:
    """Turn autograd on, whatever the caller's mode. Yields whether the caller had it on."""
    wanted = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    token = ACTING.set(None)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield wanted
    finally:
        ACTING.reset(token)


@dataclass
class Run:
    """`outputs` depend on `roots`, which stand for the `chosen` inputs. Results have a graph if `keep_graph`."""

    model: Model
    inputs: Sequence[Any]
    chosen: Sequence[int]
    roots: list[Tensor]
    outputs: list[Any]
    tape: Tape
    graph: Survey
    keep_graph: bool

    def tie(self, result: Tensor) -> Tensor:
        """Let `result` give a zero gradient, and no error, for the weights that it happens not to depend on."""
        if not self.keep_graph:
            return result.detach()
        ends = [output for output in tensors_in(self.outputs) if output.requires_grad and not output.is_complex()]
        return result + (ends or self.roots)[0].unsqueeze(0)[:0].sum()

    def finish(self, result: Tensor) -> Tensor:
        return self.tie(result).to(self.roots[0].dtype)


def _root(x: Tensor) -> Tensor:
    # An alias, so that the derivative is by this argument and not by other uses of the same tensor.
    if x.is_inference():
        return x.clone().requires_grad_()
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def as_list(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, (tuple, list)) else [returned]


def evaluate(model: Model, inputs: Sequence[Any], chosen: Sequence[int], *, wanted: bool, per_sample: bool) -> Run:
    """Run `model` inside `differentiating()`, which tells whether a graph is `wanted`."""
    model = getattr(check_model("model", model), "_orig_mod", model)  # a compiled module has no second derivative
    roots = [_root(inputs[index]) for index in chosen]
    fed = [x.clone() if isinstance(x, Tensor) and x.is_inference() else x for x in inputs]
    for index, root in zip(chosen, roots, strict=True):
        fed[index] = root.clone()  # the model may write to its input
    tape = Tape({fed[index].grad_fn for index in chosen}, per_sample=per_sample)
    token = ACTING.set(tape)
    try:
        with tape:
            outputs = as_list(model(*fed))
    finally:
        ACTING.reset(token)
    graph = survey([output.grad_fn for output in tensors_in(outputs)], tape.starts)
    differentiable = graph.has_weights or any(x.requires_grad for x in tensors_in(list(inputs)))
    return Run(model, inputs, chosen, roots, outputs, tape, graph, wanted and differentiable)
