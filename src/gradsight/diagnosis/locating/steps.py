"""Rounding, comparing and choosing. Healthy code does all three, so a step is judged by what becomes of it."""

from collections.abc import Sequence
from enum import Enum, auto

from torch import Tensor

from gradsight.diagnosis.locating.inquiry import Fault, Inquiry, size
from gradsight.diagnosis.locating.jumps import Continuity, continuity
from gradsight.diagnosis.tape import aten
from gradsight.diagnosis.tape.graph import INPUT, Barrier, Node, Value, by_site, inputs_of, open_inputs
from gradsight.diagnosis.tape.pullback import index_positions, is_opaque
from gradsight.diagnosis.tape.softening import divides, follows_its_input

_GATES = frozenset(["mul", "div", "mm", "bmm", "addmm", "mv", "dot", "pow"])
_MASK_SIZE = 1e4  # adding this much to a score removes it from a softmax


class Use(Enum):
    """What a step's result is used for, from the least to the most telling."""

    NOTHING = auto()
    BRANCH = auto()  # Python reads it
    GATE = auto()  # it selects or scales values that carry their own gradient
    TERM = auto()  # it is combined with such values in another way
    ALONE = auto()  # it becomes the output by itself


def find_steps(inquiry: Inquiry) -> list[Fault]:
    steps = [
        node
        for node in inquiry.tape.nodes
        if node.barrier is Barrier.STEP
        and inquiry.is_fed(node)
        and any(v.is_float and v.taint & INPUT for v in node.inputs)
    ]
    return [convict(inquiry, nodes) for nodes in by_site(steps).values() if is_guilty(inquiry, nodes)]


def convict(inquiry: Inquiry, nodes: list[Node]) -> Fault:
    """Open a step for later sweeps, and note a gap if a rule is missing between it and the next real numbers."""
    inquiry.repairs = inquiry.repairs.opening([nodes[0].place])
    discrete, opaque = set(_stepped_outputs(nodes)), [node for node in nodes if is_opaque(node)]
    for node in inquiry.tape.nodes[nodes[0].index :]:
        if any(value in discrete and not value.is_float for value in node.inputs):
            discrete.update(node.outputs)
            opaque += [node] if node.outputs and is_opaque(node) else []
    if (opaque := [node for node in opaque if inquiry.is_exposed(node)]) and _use_of(inquiry, nodes) is not Use.GATE:
        inquiry.gaps.append(opaque)
    first = next((node for node in nodes if inquiry.is_exposed(node)), nodes[0])
    return Fault(_cause(first), first.site, first.name, nodes)


def is_guilty(inquiry: Inquiry, nodes: Sequence[Node]) -> bool:
    use = _use_of(inquiry, nodes)
    if use is Use.NOTHING:
        return False
    if all(node.facts.jumps for node in nodes):
        return _guilty_jump(inquiry, nodes)
    if use is Use.ALONE or (nodes[0].facts.random and use is not Use.BRANCH):
        return True
    if use is Use.TERM:
        found = continuity(inquiry, nodes)
        return found in (Continuity.JUMPS, Continuity.UNKNOWN) and (inquiry.adversarial or not _wraps(inquiry, nodes))
    # A gate or a branch leaves an exact gradient on either side, unless a layer exists only to work it.
    matters = inquiry.adversarial or inquiry.starves_a_layer([*inputs_of(nodes), *nodes[0].links])
    if use is Use.BRANCH and not inquiry.adversarial:
        matters = not any(source in inquiry.reached for source in inquiry.sources)
    return matters and continuity(inquiry, nodes) is Continuity.JUMPS


def _guilty_jump(inquiry: Inquiry, nodes: Sequence[Node]) -> bool:
    """A remainder or a threshold has a true slope. It is at fault where that cancels, as in ``x - x % step``."""
    if nodes[0].name in aten.SAWTOOTH:
        closed, opened = _sizes_closed_and_open(inquiry, nodes)
        if closed < 0.01 * opened:
            return True
    return inquiry.adversarial and continuity(inquiry, nodes) in (Continuity.JUMPS, Continuity.UNKNOWN)


def _wraps(inquiry: Inquiry, nodes: Sequence[Node]) -> bool:
    """Whether the step is taken away from its own input, as in wrapping an angle. The slope is then right."""
    closed, opened = _sizes_closed_and_open(inquiry, nodes)
    return opened < 0.5 * closed


def _sizes_closed_and_open(inquiry: Inquiry, nodes: Sequence[Node]) -> tuple[float, float]:
    others = inquiry.repairs.opening([node.place for node in inquiry.exposed(Barrier.CUT)])
    closed, opened = (size(inquiry.gradients(r).values()) for r in (others, others.opening([nodes[0].place])))
    return closed, opened


def _stepped_outputs(nodes: Sequence[Node]) -> list[Value]:
    """Of ``max`` or ``sort``, only the indices move in steps."""
    return [v for node in nodes for v in node.outputs if not v.is_float or len(node.outputs) == 1]


def _use_of(inquiry: Inquiry, nodes: Sequence[Node]) -> Use:
    stepped, live, use = set(_stepped_outputs(nodes)), _live_values(inquiry), Use.NOTHING
    # A rounded number or a sign is the signal itself, even when it is scaled by something live.
    can_gate = not any(node.facts.step and node.outputs[0].is_float for node in nodes)
    for node in inquiry.tape.nodes[nodes[0].index :]:
        given = list(open_inputs(node, inquiry.shielded))
        if not any(value in stepped for value in given):
            continue
        if node.barrier is Barrier.EXIT:
            found = Use.BRANCH
        elif not any(value in live and value not in stepped for value in given):
            stepped.update(node.outputs)
            continue
        elif any(value in inquiry.feeding for value in node.outputs):
            found = Use.GATE if _gates(node, stepped, can_gate and not any(map(follows_its_input, nodes))) else Use.TERM
        else:
            continue
        use = max(use, found, key=lambda each: each.value)
    return Use.ALONE if any(value in stepped for value in inquiry.seeds or inquiry.tape.outputs) else use


def _gates(node: Node, stepped: set[Value], can_scale: bool) -> bool:
    indices = index_positions(node)
    data = [value.data for position, value in enumerate(node.inputs) if value in stepped and position not in indices]
    return not data or (can_scale and node.name in _GATES) or all(map(_is_additive_mask, data))


def _is_additive_mask(tensor: Tensor) -> bool:
    return (
        tensor.is_floating_point() and bool(tensor.any()) and bool(((tensor == 0) | (tensor < -_MASK_SIZE + 1)).all())
    )


def _live_values(inquiry: Inquiry) -> set[Value]:
    """Real numbers that vary smoothly with the input, or will once earlier faults are mended."""
    live: set[Value] = set()
    for node in inquiry.tape.nodes:
        starts = node.name == "input" or bool(node.links) or (node.name in aten.MIXING and bool(node.taint & INPUT))
        stops = node.facts.step and node.barrier is Barrier.STEP and node.place not in inquiry.repairs.opened
        if starts or (not stops and any(value in live for value in node.inputs)):
            live.update(value for value in node.outputs if value.is_float)
    return live


def _cause(node: Node) -> str:
    if node.facts.random:
        return "sample"
    if node.facts.jumps:
        return "jump"
    if node.name in aten.CASTS:
        return "integer"
    if follows_its_input(node) or divides(node):
        return "rounding"
    if node.outputs[0].is_float and len(node.outputs) == 1:
        return "step"
    return "comparison" if node.facts.elementwise else "choice"
