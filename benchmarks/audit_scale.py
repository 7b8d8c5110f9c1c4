"""An audit of ten times the examples: its CPU time and its peak memory.

Each size runs in a process of its own, from a file on disk into a folder, as the command does.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, peak_megabytes, show

EXAMPLES = 512
FACTOR = 10


def measure(examples: int = EXAMPLES) -> Iterator[Row]:
    small, large = (_in_own_process(count) for count in (examples, FACTOR * examples))
    case = f"Audit of {FACTOR * examples:,} examples"
    for what, key, unit, most in (("CPU time", "seconds", "s", 11), ("peak memory", "peak", "MB", 1.3)):
        ratio = large[key] / small[key]
        figure, peer = f"{ratio:.2f}x ({large[key]:.1f} {unit})", f"{examples:,} examples ({small[key]:.1f} {unit})"
        yield Row(f"{case}: {what}", figure, peer, f"at most {most}x", ratio <= most)
    # Imports are most of a small process, and would hide a leak.
    growth = (f"{run['peak'] - run['before']:.1f} MB" for run in (large, small))
    yield Row(f"{case}: peak memory above that before the audit", *growth)


def _in_own_process(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        images = np.load(Path(__file__).parents[1] / "tests" / "suites" / "fashion_test.npz")
        for name in ("x", "y"):  # both sizes repeat the same examples, so they are equally hard
            np.save(Path(folder, f"{name}.npy"), images[name][np.arange(count) % EXAMPLES % len(images[name])])
        command = [sys.executable, "-m", "benchmarks.audit_scale", folder]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _audit(folder: Path) -> dict[str, float]:
    import torch

    from gradsight import audit
    from gradsight.loading import load_data, load_model

    torch.set_num_threads(1)
    model = load_model(f"{Path(__file__).parents[1] / 'tests' / 'suites' / 'fashion' / 'zoo.py'}:robust").model
    data = load_data(folder / "x.npy", labels=folder / "y.npy")
    before, start = peak_megabytes(), time.process_time()
    audit(model, data.x, data.y, eps=0.1, out=folder / "run")
    return {"seconds": time.process_time() - start, "peak": peak_megabytes(), "before": before}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(_audit(Path(sys.argv[1]))))
    else:
        show(measure())
