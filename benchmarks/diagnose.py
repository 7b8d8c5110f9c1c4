"""``diagnose`` on a healthy ResNet-18, beside one forward and backward pass. Memory is measured in a process each."""

import subprocess
import sys
from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import Row, peak_megabytes, race, show
from gradsight import diagnose
from gradsight.training.models import resnet18

SHAPE = (32, 3, 32, 32)


def runs(training: bool) -> dict[str, Callable[[], None]]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x = resnet18(SHAPE[1:], 10).train(training), torch.rand(SHAPE)

    def ours() -> None:
        if not (diagnosis := diagnose(model, x)).ok:
            raise AssertionError(f"A healthy model got findings: {diagnosis}")

    def peer() -> None:
        model.zero_grad()
        model(x.clone().requires_grad_()).sum().backward()

    return {"ours": ours, "peer": peer}


def measure() -> Iterator[Row]:
    for mode in ("eval", "train"):
        case = f"ResNet-18 in {mode} mode, batch {SHAPE[0]}"
        seconds = race(rounds=3, **runs(mode == "train"))
        ratio = seconds["ours"] / seconds["peer"]
        yield Row(f"{case}: CPU time", f"{ratio:.1f}x", f"One pass: {seconds['peer']:.2f} s", "10x", ratio <= 10)
        ours, peer = (_growth(mode, who) for who in ("ours", "peer"))
        yield Row(f"{case}: memory", f"{ours / peer:.2f}x", f"One pass: {peer:.0f} MB", "2x", ours <= 2 * peer)


def _growth(mode: str, who: str) -> float:
    command = [sys.executable, "-m", "benchmarks.diagnose", mode, who]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    if sys.argv[1:]:
        run = runs(sys.argv[1] == "train")[sys.argv[2]]
        before = peak_megabytes()
        run()
        print(peak_megabytes() - before)
    else:
        show(measure())
