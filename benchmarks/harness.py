"""What every benchmark shares: the row that it reports, and a fair way to time."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Row(NamedTuple):
    case: str
    figure: str
    peer: str
    target: str = ""
    met: bool | None = None


def race(rounds: int = 5, **runs: Callable[[], object]) -> dict[str, float]:
    """Least CPU seconds of each callable. They run in turn, so that machine noise hits all alike."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.process_time()
            run()
            best[name] = min(best[name], time.process_time() - start)
    return best


def show(rows: Iterable[Row]) -> None:
    """Print rows as a Markdown table, each as soon as it is measured."""
    print("| Case | gradsight | Beside | Target |\n|---|---|---|---|")
    for row in rows:
        missed = " (missed)" if row.met is False else ""
        print(f"| {row.case} | {row.figure} | {row.peer} | {row.target}{missed} |", flush=True)
