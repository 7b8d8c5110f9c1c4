"""What every benchmark shares: the row that it reports, and a fair way to time."""

import os
import resource
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

NO_CIFAR = "skipped: set CIFAR10 to the folder of the data"


class Row(NamedTuple):
    case: str
    figure: str
    peer: str
    target: str = ""
    met: bool | None = None


def race(rounds: int = 5, warm: bool = False, **runs: Callable[[], object]) -> dict[str, float]:
    """Least CPU seconds of each callable. They run in turn, so that machine noise hits all alike.

    With `warm`, each is timed on its second call in a row, so that none pays for a cache that another has emptied.
    """
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            if warm:
                run()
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


def cifar_file(split: str) -> Path | None:
    """``cifar10_SPLIT.npz`` in the folder that $CIFAR10 names: uint8 images ``x``, channels first, and labels ``y``."""
    folder = os.environ.get("CIFAR10")
    return Path(folder, f"cifar10_{split}.npz") if folder else None


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage also counts the parent's memory at the fork
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
