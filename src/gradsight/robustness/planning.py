"""Choose how to attack a model: locate its faults, try the repairs that fit them, and check the winner."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gradsight.attacks.search import Search
from gradsight.attacks.threat import Threat
from gradsight.diagnosis import bridges
from gradsight.diagnosis.locating import roughness
from gradsight.diagnosis.locating.estimators import hidden_places
from gradsight.diagnosis.locating.inquiry import Fault, Inquiry
from gradsight.diagnosis.locating.locate import locate
from gradsight.diagnosis.locating.roughness import Fidelity
from gradsight.diagnosis.repairing import repairs_for
from gradsight.diagnosis.subject import Subject
from gradsight.diagnosis.tape.choosing import uses_of_choices
from gradsight.diagnosis.tape.graph import Barrier, Node
from gradsight.diagnosis.tape.lookups import is_lookup
from gradsight.diagnosis.tape.softening import divides, follows_its_input
from gradsight.diagnosis.tape.sweep import Bridge, Operation, Repairs
from gradsight.robustness.effort import Effort
from gradsight.robustness.exact import with_exact_bridges
from gradsight.robustness.outcome import Check
from gradsight.robustness.reach import find_stage
from gradsight.robustness.scores import Reading, choose_reading, plain_reading
from gradsight.robustness.siege import Arsenal
from gradsight.robustness.trial import Trial
from gradsight.robustness.views import Classifier, View, can_relax

_SAMPLE, _SAMPLE_ELEMENTS = 37, 2**16  # a prime, so that no layer's width is mistaken for the batch
_TEMPERATURES = {"sharper": 0.4, "softer": 3.0}
_WORTH_KEEPING = 0.7  # of the best repair's strength
_CLEARLY_STRONGER = 1.3


@dataclass
class Plan:
    """`suspect` is the narrowest place known, to be blamed if a check fails and no fault was found."""

    plain: View
    plain_runs: bool
    arsenal: Arsenal
    faults: list[Fault]
    suspect: Fault
    checks: list[Check]
    repairs: tuple[str, ...]
    random: bool
    passes: int


def plan_attack(classifier: Classifier, x: Tensor, threat: Threat, effort: Effort) -> Plan:
    if not threat.eps:  # there is no ball to look around in, so take a small one
        threat = replace(threat, eps=0.01 * (float(x.std()) or 1.0))
    subject = Subject(classifier, (x,), parameters=False, nudge=partial(_anywhere_within, threat))
    located = locate(subject, {}, adversarial=True)
    inquiry, faults = located.inquiry, located.faults
    rough, widths = roughness.measure_roughness(inquiry)
    faults += rough
    reading, deepest = choose_reading(inquiry, faults)
    spans = with_exact_bridges(inquiry, faults, bridges.span_gaps(inquiry))
    repairs = repairs_for(located, spans)
    repairs = replace(repairs, widths=widths) if repairs.mended else repairs

    plain = View("autograd", classifier, plain_reading(inquiry.tape.outputs[0].data))
    base = View(_describe(repairs), classifier, reading, repairs, subject.refusal is None)
    plain_runs = _has_gradient(plain, x, threat)
    if not plain_runs:
        base = base.but(base.name, mended=True)
    trial = Trial(base, x, threat, effort, located.random)
    views = _ranked(trial, [base, *_variants(base, inquiry, spans, widths)])
    faults += _misleading_estimators(trial, base, views[0], inquiry)
    prediction = trial.predicts(views[0])
    stages = [] if located.random and not inquiry.repeatable else roughness.stage_fidelities(inquiry, views[0].repairs)
    suspect = _suspect(inquiry, stages)
    unfaithful = [stage for stage in stages if roughness.is_unfaithful(stage[0])]
    trusted = bool(prediction.passed)
    if unfaithful or not trusted:
        fallbacks = _fallbacks(views[0], subject, unfaithful, deepest)
        beaten = any(trial.strength(view) > _CLEARLY_STRONGER * trial.strength(views[0]) for view in fallbacks)
        trusted = trusted and not beaten
        if not trusted:
            views = _ranked(trial, [*views, *fallbacks])
            faults += [suspect] if unfaithful or not faults else []

    has_steps = bool(hidden_places(inquiry)) or any(
        fault.cause not in ("scale", "softmax", "no_grad", "detach") for fault in faults
    )
    is_rough = has_steps or not trusted
    searchable = is_rough and threat.norm == "Linf" and not located.random
    arsenal = Arsenal(
        views,
        transfer=replace(base, name="transfer", relaxed=True) if can_relax(base, inquiry.tape) else None,
        stage=find_stage(inquiry, _first_barrier(inquiry, faults)) if searchable else None,
        rough=is_rough,
        trusted=trusted,
    )
    checks = [prediction, *trial.sanity_checks(views[0])]
    described = _described(arsenal, effort, located.random) if faults else ()
    passes = trial.passes + subject.runs * len(x)
    inquiry.tape.release()
    return Plan(plain, plain_runs, arsenal, faults, suspect, checks, described, located.random, passes)


def sample_rows(count: int, shape: Sequence[int]) -> list[int]:
    """The examples to plan on. They are spread over the data, which may be sorted by class.

    A lone example is doubled, to show the batch axis.
    """
    taken = max(2, min(_SAMPLE, _SAMPLE_ELEMENTS // math.prod(shape), count))
    return [row * (count - 1) // (taken - 1) for row in range(taken)]


def _anywhere_within(threat: Threat, point: Tensor, generator: torch.Generator) -> Tensor:
    if threat.norm == "L2":
        return threat.sample(point, generator)
    low, high = threat.box(point)
    return low.lerp(high, torch.rand(point.shape, generator=generator).to(point))


def _has_gradient(plain: View, x: Tensor, threat: Threat) -> bool:
    search = Search(plain, x[:2], x.new_zeros(2).long(), threat)
    try:
        search.visit(search.open_rows(), search.x, differentiate=True)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model ran a moment ago, so it is the gradient that fails
        return False
    return True


def _variants(base: View, inquiry: Inquiry, spans: list[bridges.Span], widths: dict[Operation, float]) -> list[View]:
    """Repairs that might do better: other stand-ins, other surrogates, and a look inside the user's estimators."""
    repairs, variants = base.repairs, []

    def bridges_apart_from(nodes: Iterable[Node]) -> tuple[Bridge, ...]:
        sites = {node.site for node in nodes}
        return tuple(each.bridges[0] for each in spans if each.bridges and not each.sites & sites)

    for rank in range(1, max((len(each.bridges) for each in spans), default=0)):
        chosen = tuple(each.bridges[min(rank, len(each.bridges) - 1)] for each in spans if each.bridges)
        variants.append(base.but(_describe(replace(repairs, bridges=chosen)), bridges=chosen))
    if repairs.softens_choices and repairs.bridges:
        others = bridges_apart_from(uses_of_choices(inquiry.tape, repairs.opened))
        variants.append(base.but("a softmax for each choice", bridges=others))
    if lookups := [node for gap in inquiry.gaps for node in gap if is_lookup(node)]:
        others = bridges_apart_from(lookups)
        variants.append(base.but("a secant across each lookup", bridges=others, softens_lookups=True))
    if repairs.mended and (inquiry.gaps or len(repairs.opened) > 2):
        first = min((gap[0].index for gap in inquiry.gaps), default=0)
        if around := bridges.around_preprocessing(inquiry, roughness.bottlenecks(inquiry.tape), first):
            variants.append(base.but(f"a bridge by {around.name}", bridges=(*repairs.bridges, around)))
    if hidden := hidden_places(inquiry):
        name = "gradients of what the model's own estimators stand in for"
        variants.append(base.but(name, opened=repairs.opened | hidden, mended=True, widths=widths))
    secants = [
        n for n in inquiry.tape.nodes if n.barrier is Barrier.STEP and n.place in repairs.opened and n.facts.elementwise
    ]
    if any(map(follows_its_input, secants)):
        variants.append(base.but(f"{base.name}, seeking the next step", seeks_steps=True))
    is_soft = repairs.softened or (repairs.softens_choices and not repairs.bridges)
    if is_soft or any(not follows_its_input(node) and not divides(node) for node in secants):
        variants += [base.but(f"{base.name}, {word}", temperature=value) for word, value in _TEMPERATURES.items()]
    if repairs.mended and any(value in inquiry.reached for value in inquiry.tape.inputs):
        variants.append(replace(base, name="autograd's own gradient", repairs=Repairs(mended=True)))
    return variants


def _fallbacks(best: View, subject: Subject, unfaithful: list[Fidelity], deepest: Reading | None) -> list[View]:
    """Repairs that need no rule: bridge each stage whose gradient is no use, or skip what follows the logits."""
    spans = [bridges.span(subject, sink[0], source, sink) for _, source, sink in unfaithful]
    fallbacks = []
    for rank in range(max((len(each.bridges) for each in spans), default=0)):
        chosen = tuple(each.bridges[min(rank, len(each.bridges) - 1)] for each in spans if each.bridges)
        name = f"module-level BPDA with {chosen[0].name}"
        fallbacks.append(best.but(name, bridges=(*best.repairs.bridges, *chosen), mended=True))
    if deepest is not None and deepest != best.reading:
        fallbacks.append(replace(best, name="the innermost logits", reading=deepest))
    return fallbacks


def _ranked(trial: Trial, views: list[View]) -> list[View]:
    if len(views) == 1:
        return views
    ranked = sorted(views, key=lambda view: -trial.strength(view))
    kept = [view for view in ranked if trial.strength(view) >= _WORTH_KEEPING * trial.strength(ranked[0])]
    distinct = [
        v for i, v in enumerate(kept) if not any(torch.equal(trial.margins(v), trial.margins(w)) for w in kept[:i])
    ]
    return [view for view in distinct if view.reading == ranked[0].reading]  # one search compares one kind of score


def _misleading_estimators(trial: Trial, base: View, best: View, inquiry: Inquiry) -> list[Fault]:
    hidden = hidden_places(inquiry) - base.repairs.opened
    if not hidden & best.repairs.opened or trial.strength(best) <= 2 * trial.strength(base):
        return []
    chosen = [n for n in inquiry.tape.nodes if n.place in hidden and n.barrier is not Barrier.STEP and n.site.line]
    return [Fault.at("estimator", chosen[:1])] if chosen else []


def _suspect(inquiry: Inquiry, stages: list[Fidelity]) -> Fault:
    if not stages:
        return Fault.at("unexplained", [inquiry.tape.outputs[0].node])
    _, _, sink = min(stages, key=lambda stage: stage[0])
    return Fault.at("unexplained", [inquiry.tape.batches()[sink].node])


def _first_barrier(inquiry: Inquiry, faults: list[Fault]) -> int:
    """The first node whose output may move in steps. A cut changes no number, and an exit only once it returns."""
    hidden = {place for place in hidden_places(inquiry) if place.barrier is not Barrier.CUT}
    inside = [node for node in inquiry.tape.nodes if node.place in hidden]
    blamed = [node for fault in faults for node in fault.nodes[:1] if node.barrier not in (Barrier.CUT, Barrier.EXIT)]
    return min((node.index for node in (*inside, *blamed, *(gap[0] for gap in inquiry.gaps))), default=0)


def _describe(repairs: Repairs) -> str:
    barriers = {place.barrier for place in repairs.opened}
    parts = [
        *(["the graph joined at its cuts"] if Barrier.CUT in barriers else []),
        *(["surrogates for steps"] if Barrier.STEP in barriers else []),
        *(["custom gradients replaced"] if Barrier.OVERRIDE in barriers else []),
        *(["softened slopes"] if repairs.softened else []),
        *dict.fromkeys(f"a bridge by {bridge.name}" for bridge in repairs.bridges),
    ]
    return ", ".join(parts) or (
        "the gradient in float32, without hooks or NaN" if repairs.mended else "autograd's gradient"
    )


def _described(arsenal: Arsenal, effort: Effort, random: bool) -> tuple[str, ...]:
    reading = arsenal.views[0].reading
    notes = [
        *(view.name for view in arsenal.views[: effort.views]),
        *(["logits from inside the model"] if reading.inner else []),
        *(["rescaled scores"] if reading.scale != 1 else []),
        *(["averaging over random draws"] if random else []),
        *(["a search of the outputs that each input value can reach"] if arsenal.stage else []),
        *(["transfer from the model without its masking stages"] if arsenal.transfer and not random else []),
        *(["black-box search"] if not arsenal.trusted and not random else []),
    ]
    return tuple(note[0].upper() + note[1:] for note in notes)
