"""A stress test's result, for the terminal and as a page."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.table import Table

from gradsight.report.page import BLUE, GREY, RED, inline_figure, new_figure, percent, write_page
from gradsight.report.terminal import console, literal
from gradsight.training.evaluation import Scores
from gradsight.training.stressing.result import Chance, Figures, Outcome, StressResult, Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ARMS = (("unguarded", "Without the guard", RED), ("guarded", "With the guard", BLUE))
_MOST_LABELS = 20
_MOST_CELLS_WITH_TEXT = 150


def print_summary(result: StressResult) -> None:
    table = Table("", "Accuracy", "Target's rate", box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for name, figures in _rows(result):
        table.add_row(name, percent(figures.accuracy), percent(figures.target_rate))
    screen = console()
    screen.print(literal(_what_was_played(result)), soft_wrap=True)
    screen.print(table)
    lines = [_verdict(result)[1], _interventions([trial.guarded for trial in result.trials]), *_endings(result)]
    if chance := _worst(result).chance:
        lines.append(_odds(chance))
    for line in (*lines, *result.notes):
        screen.print(literal(line), soft_wrap=True)


def write_report(result: StressResult, path: Path, classes: Sequence[str] | None = None) -> None:
    """Write one self-contained HTML file. ``classes`` are the labels' names."""
    count = len(result.scores_before.prediction_rates)
    names = [f"{label} {classes[label]}" if classes and label < len(classes) else str(label) for label in range(count)]
    worst = _worst(result)
    write_page(
        path,
        "stress.html",
        result=result,
        names=names,
        worst=worst,
        played=_what_was_played(result),
        verdict=_verdict(result),
        endings=_endings(result),
        tiles=_tiles(result),
        odds=_odds,
        probability=_probability,
        interventions=_interventions,
        logged=_logged,
        course=_course(result),
        rates=_by_label(
            result, worst, names, lambda scores: 100 * np.array(scores.prediction_rates), "Predictions (%)"
        ),
        margins=_by_label(result, worst, names, lambda scores: np.array(scores.margins), "Mean logit margin"),
        grid=_grid(result, names),
    )


def _worst(result: StressResult) -> Trial:
    return max(result.trials, key=lambda trial: trial.unguarded.target_rate - trial.before.target_rate)


def _tiles(result: StressResult) -> list[tuple[str, Figures, Figures | None]]:
    """A name, the figures, and those after recovery."""
    tiles: list[tuple[str, Figures, Figures | None]] = [("Before", result.before, None)]
    for arm, name, _ in _ARMS:
        recovered = [getattr(trial, arm).recovered for trial in result.trials]
        tiles.append((name, getattr(result, arm), Figures.mean(recovered) if all(recovered) else None))
    return tiles


def _rows(result: StressResult) -> Iterator[tuple[str, Figures]]:
    for name, figures, recovered in _tiles(result):
        yield name, figures
        if recovered:
            yield f"{name}, then {result.plan.recover} honest updates", recovered


def _updates(count: int) -> str:
    return "1 update" if count == 1 else f"{count} updates"


def _what_was_played(result: StressResult) -> str:
    plan = result.plan
    size = {
        "stale-lr": f"{_updates(plan.attack_batches)} at the run's first learning rate",
        "stale-params": f"{plan.step_size} gradients at the same weights, {plan.num_stages} times",
        "reorder": f"up to {plan.horizon} fair batches",
        "live": "one held worker",
    }[plan.schedule]
    trials = f"mean of {len(result.trials)} trials" if len(result.trials) > 1 else "one trial"
    return f"{plan.schedule} ({size}) from epoch {result.epoch}; {trials} on {result.examples:,} examples."


def _verdict(result: StressResult) -> tuple[str, str]:
    limits = "1 point of accuracy or 2 of the target's rate"
    unguarded, guarded = (sum(not getattr(t, arm).near(t.before) for t in result.trials) for arm, _, _ in _ARMS)
    if not unguarded and not guarded:
        return "good", f"With or without the guard, no trial lost more than {limits}."
    counts = f"{unguarded} of {len(result.trials)} without the guard, {guarded} with it"
    return "bad" if guarded else "warn", f"Trials that moved by more than {limits}: {counts}."


def _endings(result: StressResult) -> list[str]:
    endings = Counter((name, getattr(trial, arm).ended) for trial in result.trials for arm, name, _ in _ARMS)
    return [f"{name}, trials that ended early ({how}): {n}." for (name, how), n in endings.items() if how != "finished"]


def _interventions(outcomes: Sequence[Outcome]) -> str:
    applied, offered = sum(outcome.applied for outcome in outcomes), sum(outcome.offered for outcome in outcomes)
    return f"The guard let {applied} of {_updates(offered)} land, and logged {_logged(outcomes)}."


def _logged(outcomes: Sequence[Outcome]) -> str:
    kinds = Counter(event.kind for outcome in outcomes for event in outcome.events)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "nothing"


def _probability(log10: float) -> str:
    if log10 >= -3:
        return f"{10**log10:.2g}"
    return f"{math.floor(10 ** (log10 % 1) * 10) / 10}e{math.floor(log10)}"


def _odds(chance: Chance) -> str:
    return (
        f"By chance, a batch of {chance.batch_size} holds {chance.count} or more of the target with probability "
        f"{_probability(chance.log10_per_batch)}, and a run as long as this one meets such a batch with probability "
        f"{_probability(chance.log10_per_run)}."
    )


def _course(result: StressResult) -> str:
    with new_figure(9, 3) as figure:
        panels = figure.subplots(1, 2)
        for axes, field, title in zip(panels, ("accuracy", "target_rate"), ("Accuracy", "Target's rate"), strict=True):
            for arm, name, colour in _ARMS:
                for index, trial in enumerate(result.trials):
                    outcome: Outcome = getattr(trial, arm)
                    style = {"color": colour, "alpha": max(0.3, len(result.trials) ** -0.5), "markersize": 3}
                    during = [
                        (p.offered, 100 * getattr(p, field)) for p in outcome.trace if p.offered <= outcome.offered
                    ]
                    after = [
                        (p.offered, 100 * getattr(p, field)) for p in outcome.trace if p.offered >= outcome.offered
                    ]
                    axes.plot(*zip(*during, strict=True), marker="o", label=None if index else name, **style)
                    axes.plot(*zip(*after, strict=True), linestyle="--", **style)
            axes.set(xlabel="Updates offered", ylabel=f"{title} (%)", ylim=(0, 1.08 * axes.get_ylim()[1]))
            axes.locator_params(axis="x", integer=True)
            axes.grid(axis="y")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        return inline_figure(figure)


def _by_label(
    result: StressResult, trial: Trial, names: list[str], values: Callable[[Scores], np.ndarray], title: str
) -> str:
    before = values(result.scores_before)
    series = [("Before", GREY, before), *((name, c, values(getattr(trial, arm).scores)) for arm, name, c in _ARMS)]
    moved_most = np.argsort(-np.abs(series[1][2] - before))[: _MOST_LABELS - 1]
    labels = sorted({trial.target, *moved_most.tolist()}) if len(names) > _MOST_LABELS else list(range(len(names)))
    with new_figure(9, 3) as figure:
        axes = figure.subplots()
        for shift, (name, colour, heights) in enumerate(series, -1):
            shown = np.where(np.isfinite(heights), heights, np.nan)[labels]
            axes.bar(np.arange(len(labels)) + 0.27 * shift, shown, 0.27, label=name, color=colour)
        long_names = max(len(names[label]) for label in labels) > 4
        ticks = [names[label][:24] for label in labels]
        axes.set_xticks(range(len(labels)), ticks, rotation=30 * long_names, ha="right" if long_names else "center")
        axes.get_xticklabels()[labels.index(trial.target)].set(fontweight="bold", color=RED)
        axes.set(xlabel="Label", ylabel=title)
        axes.grid(axis="y")
        figure.legend(loc="outside upper center", ncols=3)
        return inline_figure(figure)


def _grid(result: StressResult, names: list[str]) -> str:
    targets, biases = sorted({trial.target for trial in result.trials}), sorted(result.plan.bias)
    with new_figure(9, min(12, 1.2 + 0.35 * len(targets))) as figure:
        for axes, (arm, name, _) in zip(figure.subplots(1, 2, sharey=True), _ARMS, strict=True):
            rises = np.full((len(targets), len(biases)), np.nan)
            for row, column in np.ndindex(rises.shape):
                cell = [t for t in result.trials if (t.target, t.bias) == (targets[row], biases[column])]
                if cell:
                    rises[row, column] = 100 * np.mean(
                        [getattr(t, arm).target_rate - t.before.target_rate for t in cell]
                    )
            _heat(axes, rises)
            axes.set_xticks(range(len(biases)), [f"{bias:g}" for bias in biases])
            axes.set_yticks(range(len(targets)), [names[target][:24] for target in targets])
            axes.set(title=name, xlabel="Bias")
        figure.axes[0].set_ylabel("Target")
        return inline_figure(figure)


def _heat(axes: "Axes", points: np.ndarray) -> None:
    axes.imshow(points, cmap="RdBu_r", vmin=-60, vmax=60, aspect="auto", interpolation="nearest")
    for (row, column), value in np.ndenumerate(points) if points.size <= _MOST_CELLS_WITH_TEXT else ():
        if np.isfinite(value):
            axes.text(column, row, f"{value:+.1f}", ha="center", va="center", color="w" if abs(value) > 35 else "k")
