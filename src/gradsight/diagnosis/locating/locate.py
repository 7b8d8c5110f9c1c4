"""Run the detectors in the order in which each one's repairs let the next one see further."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsight.diagnosis.locating import chance, cuts, estimators, outside, saturation, starvation, steps
from gradsight.diagnosis.locating.inquiry import Fault, Gradients, Inquiry
from gradsight.diagnosis.locating.nonfinite import NonfiniteWatch
from gradsight.diagnosis.locating.scripts import placed_in_scripts
from gradsight.diagnosis.subject import Subject, site_of_error
from gradsight.diagnosis.tape import aten
from gradsight.diagnosis.tape.graph import Cotangents, Node
from gradsight.diagnosis.tape.recording import Recording
from gradsight.diagnosis.tape.sweep import Repairs, Watcher
from gradsight.errors import GradsightError, first_sentence
from gradsight.intercept import tensors_in


@dataclass
class Located:
    inquiry: Inquiry
    faults: list[Fault]

    @property
    def random(self) -> bool:
        return any(fault.cause == "random" for fault in self.faults)


def locate(subject: Subject, names: Mapping[nn.Parameter, str], adversarial: bool = False) -> Located:
    """`names` holds the parameters whose gradient is asked about, beside that of the inputs."""
    with torch.inference_mode(False):
        recording, leaves = subject.first_run()
        tape = recording.tape
        try:
            if not tape.outputs:
                raise GradsightError(
                    f"The function returned {type(recording.result).__name__}, which holds no tensor, so there is no "
                    "gradient to follow. Return the tensor itself, not its .item() or .numpy()."
                )
            sources = [*tape.inputs, *(value for parameter, value in tape.parameters.items() if parameter in names)]
            inquiry = Inquiry(subject, tape, sources, adversarial)
            autograds, failure = _ask_autograd(inquiry, recording, leaves)
        finally:
            recording.undo()
        weights_learn = any(autograds[value].any() for value in tape.parameters.values() if value in autograds)
        faults = estimators.find_meddlers(inquiry, autograds) if failure is None else []
        del recording, autograds
        return Located(inquiry, _detect(inquiry, names, faults, failure, weights_learn))


def _detect(
    inquiry: Inquiry,
    names: Mapping[nn.Parameter, str],
    faults: list[Fault],
    failure: Exception | None,
    weights_learn: bool,
) -> list[Fault]:
    draws = chance.find_randomness(inquiry)
    entries = outside.link_entries(inquiry)
    inquiry.shielded = estimators.shielded_edges(inquiry.tape)
    flow, nonfinite = saturation.FlowWatch(), NonfiniteWatch()
    inquiry.follow_autograd(_both(flow, nonfinite))

    exits = outside.find_exits(inquiry, entries)
    faults += [*nonfinite.faults(inquiry), *exits, *steps.find_steps(inquiry)]
    faults += cuts.find_cuts(inquiry, exits)
    faults += estimators.find_wrong_estimators(inquiry)
    faults += starvation.find_lost_curvature(inquiry, weights_learn)
    dead_ends, underflows = flow.dead_ends, flow.underflows
    if inquiry.repairs != Repairs():  # what lies before a barrier has been reached by no gradient yet
        flow = saturation.FlowWatch()
        inquiry.gradients(inquiry.repairs, flow)
        flow.underflows = underflows
    faults += [*flow.faults(inquiry), *saturation.find_absorption(inquiry)]
    faults += starvation.find_underivable(inquiry, flow.dead_ends, faults, failure is not None)
    if inquiry.subject.refusal is not None:
        error = inquiry.subject.refusal
        faults.append(Fault("refusal", site_of_error(error), "error", facts={"error": first_sentence(error)}))
    if failure is not None and (not faults or "inplace" in str(failure)):
        faults.append(_fault_of_failure(inquiry, failure))
    faults += starvation.find_starvation(inquiry, names, faults, dead_ends)
    return placed_in_scripts(inquiry.tape, faults + draws)


def _both(*watchers: saturation.FlowWatch | NonfiniteWatch) -> Watcher:
    def watch(node: Node, cotangents: Cotangents, gradients: Cotangents) -> None:
        for watcher in watchers:
            watcher(node, cotangents, gradients)

    return watch


def _ask_autograd(inquiry: Inquiry, recording: Recording, leaves: list[Tensor]) -> tuple[Gradients, Exception | None]:
    """Autograd's own gradients, or the error that it raises in their place."""
    tape = inquiry.tape
    ends = {value: t for value, t in zip(tape.outputs, tensors_in(recording.result), strict=True) if t.requires_grad}
    starts = {value: leaf for value, leaf in zip(tape.inputs, leaves, strict=True) if leaf.requires_grad}
    starts |= {value: parameter for parameter, value in tape.parameters.items()}
    if not ends or not starts:
        return {}, None
    keep = any(node.native for node in tape.nodes)  # a custom backward is called again, with what it saved
    try:
        seeds = [inquiry.seeds[value] for value in ends]
        found = torch.autograd.grad(list(ends.values()), list(starts.values()), seeds, keep, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return {}, error.with_traceback(None)
    return {value: gradient for value, gradient in zip(starts, found, strict=True) if gradient is not None}, None


def _fault_of_failure(inquiry: Inquiry, failure: Exception) -> Fault:
    nodes, text = inquiry.tape.nodes, str(failure)
    if "inplace operation" in text:
        shape = re.search(r"Tensor \[([\d, ]*)\]", text)
        writes = [node for node in nodes if node.facts.written and node.outputs and node.taint]
        same_shape = [n for n in writes if shape and str(list(n.outputs[0].data.shape)) == f"[{shape[1]}]"]
        candidates = same_shape or writes
        spoilers = [node for node in candidates if _overwrites_what_was_saved(inquiry, node)]
        if candidates:
            return Fault.at("overwritten", (spoilers or candidates)[:1])
    named = [node for node in nodes if node.call and node.taint and re.search(rf"\b(aten::)?_?{node.name}\b", text)]
    return Fault.at("failure", (named or nodes[-1:])[:1], error=first_sentence(failure))


def _overwrites_what_was_saved(inquiry: Inquiry, write: Node) -> bool:
    """Linear operations save nothing, so the old value must come from, or have gone into, another kind."""
    if not write.inputs:
        return False
    old = write.inputs[0]
    linear = aten.COPIES | {"add", "sub", "neg", "sum", "mean", "cat", "stack"}
    users = [node for node in inquiry.tape.nodes[old.node.index + 1 : write.index] if old in node.inputs]
    saves_result = old.node.name not in linear | aten.MIXING | {"mul"} and not old.node.facts.is_view
    return saves_result or any(node.name not in linear and not node.facts.is_view for node in users)
