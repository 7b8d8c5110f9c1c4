"""The derivative of one output column by one input column, as MindElec's `Grad` and `SecondOrderGrad` give it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradsight.errors import GradsightError
from gradsight.intercept import tensors_in
from gradsight.operators.arguments import Model, check_field, check_index, check_model, check_points
from gradsight.operators.crosscheck import crosscheck
from gradsight.operators.field import Field
from gradsight.operators.graph import survey
from gradsight.operators.reverse import column_gradient, refuse_mixing_in_column
from gradsight.operators.run import Run, as_list, differentiating, evaluate
from gradsight.operators.tape import Tape
from gradsight.rules import active_surrogates

_INPUT_COLUMN, _OUTPUT_COLUMN = "a column of the input", "a column of the output"


def _first_output(name: str, outputs: list[Any], x: Tensor) -> Tensor:
    return check_field(name, outputs[0] if outputs else None, len(x))


class Grad(nn.Module):
    """``Grad(model, argnum)(*inputs, input_idx, output_idx, net_out)``, all positional.

    Gives column `output_idx` of the output differentiated by column `input_idx` of input `argnum`, with shape
    (batch, 1), or by all its columns if `input_idx` is None. `net_out` is None, or the model's output for these inputs,
    which saves running the model if its graph leads to the input. Of several outputs the first is taken.
    """

    def __init__(self, model: Model, argnum: int = 0) -> None:
        super().__init__()
        self.model = check_model("model", model)
        self.argnum = check_index("argnum", argnum)

    def forward(self, *arguments: Any) -> Tensor:
        if len(arguments) < 4:
            raise GradsightError(
                f"Grad takes the model's inputs and then input_idx, output_idx and net_out, so at least 4 arguments, "
                f"not {len(arguments)}. For example: grad(x, 0, 0, None)."
            )
        *inputs, input_idx, output_idx, net_out = arguments
        check_index("argnum", self.argnum, len(inputs), "one of the inputs")
        x = check_points(f"Input {self.argnum}", inputs[self.argnum])
        if input_idx is not None:
            input_idx = check_index("input_idx", input_idx, x.shape[1], _INPUT_COLUMN)
        with differentiating() as wanted:
            run, gradient = self._reuse(inputs, output_idx, net_out, wanted) or self._run(inputs, output_idx, wanted)
            return run.finish(gradient if input_idx is None else gradient[:, input_idx : input_idx + 1])

    def _run(self, inputs: Sequence[Any], output_idx: object, wanted: bool) -> tuple[Run, Tensor]:
        run = evaluate(self.model, inputs, [self.argnum], wanted=wanted, per_sample=True)
        y = _first_output("The model's output", run.outputs, run.roots[0])
        column = check_index("output_idx", output_idx, y.shape[1], _OUTPUT_COLUMN)
        field = Field(run, y, 1)
        return run, column_gradient(field.value, field.x, column, graph=run.keep_graph)

    def _reuse(
        self, inputs: Sequence[Any], output_idx: object, net_out: Any, wanted: bool
    ) -> tuple[Run, Tensor] | None:
        if net_out is None:
            return None
        x = inputs[self.argnum]
        y = _first_output("net_out", as_list(net_out), x)
        column = check_index("output_idx", output_idx, y.shape[1], _OUTPUT_COLUMN)
        if not (x.requires_grad and y.requires_grad) or active_surrogates():
            return None
        starts = {get_gradient_edge(x).node}
        graph = survey([y.grad_fn], starts)
        # Other inputs made from x would add their share to what must be a partial derivative.
        others = [t for t in tensors_in([*inputs[: self.argnum], *inputs[self.argnum + 1 :]]) if t.requires_grad]
        nodes = [get_gradient_edge(other).node for other in others]
        if y.grad_fn not in graph.dependent or not survey(nodes, starts).dependent.isdisjoint(nodes):
            return None
        try:
            gradient = column_gradient(y, x, column, graph=wanted)
        except RuntimeError:  # the graph was freed, or the weights have changed since; any other fault recurs
            return None
        refuse_mixing_in_column(y, x, column, gradient)
        run = Run(self.model, inputs, [self.argnum], [x], [y], Tape(starts, per_sample=False), graph, wanted)
        crosscheck(run, 1)
        return run, gradient


class SecondOrderGrad(nn.Module):
    """Column `output_idx` of the output differentiated by two columns of the input. Shape (batch, 1)."""

    def __init__(self, model: Model, input_idx1: int, input_idx2: int, output_idx: int) -> None:
        super().__init__()
        self.model = check_model("model", model)
        self.input_idx1 = check_index("input_idx1", input_idx1, things=_INPUT_COLUMN)
        self.input_idx2 = check_index("input_idx2", input_idx2, things=_INPUT_COLUMN)
        self.output_idx = check_index("output_idx", output_idx, things=_OUTPUT_COLUMN)

    def forward(self, x: Tensor) -> Tensor:
        count = check_points("x", x).shape[1]
        check_index("input_idx1", self.input_idx1, count, _INPUT_COLUMN)
        check_index("input_idx2", self.input_idx2, count, _INPUT_COLUMN)
        with differentiating() as wanted:
            run = evaluate(self.model, [x], [0], wanted=wanted, per_sample=True)
            y = _first_output("The model's output", run.outputs, x)
            check_index("output_idx", self.output_idx, y.shape[1], _OUTPUT_COLUMN)
            field = Field(run, y, 2)
            first = column_gradient(field.value, field.x, self.output_idx)
            second = column_gradient(first, field.x, self.input_idx1, graph=run.keep_graph)
            return run.finish(second[:, self.input_idx2 : self.input_idx2 + 1])
