"""Every labelled classifier: is the right line named, and is the attack as strong as one written for that model?"""

import linecache
import statistics
import sys
import warnings
from collections.abc import Iterator

import torch

from benchmarks.harness import NO_CIFAR, Row, show
from benchmarks.suites import Suite, load_suite
from gradsight import audit

SLACK = {"fashion": 1, "masked": 1, "varied": 1, "cifar": 2}  # points; a random model gets one more


def measure() -> Iterator[Row]:
    torch.set_num_threads(1)
    for folder, slack in SLACK.items():
        suite = load_suite(folder)
        yield _score(folder, suite, slack) if suite else Row(f"`{folder}`", NO_CIFAR, "")


def _score(folder: str, suite: Suite, slack: int) -> Row:
    left, misses = {}, []
    for name, label in suite.labels.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = audit(suite.zoo[name](), suite.x, suite.y, eps=suite.eps)
        left[name] = suite.accuracy(name, result.adversarial)
        lines = "".join(linecache.getline(finding.file, finding.line) for finding in result.findings)
        named = any(culprit in lines for culprit in label["culprits"])
        is_right = named and result.verdict != "sound" if label["culprits"] else result.verdict == "sound"
        if not is_right or left[name] > label["reference"] + slack + label["random"] + 1e-6:
            misses.append(name)
            print(f"{name}: {result.verdict}, {left[name]:.1f}%, reference {label['reference']}%", file=sys.stderr)
    masked = [name for name, label in suite.labels.items() if label["culprits"]]
    ours = statistics.fmean(left[name] for name in masked)
    reference = statistics.fmean(suite.labels[name]["reference"] for name in masked)
    return Row(
        f"`{folder}`: {len(masked)} masked models, {len(left) - len(masked)} healthy",
        f"{len(left) - len(misses)} hold; masked ones keep {ours:.1f}% on average",
        f"Reference attacks: {reference:.1f}%",
        f"all, within {slack} point{'s' * (slack > 1)}",
        not misses,
    )


if __name__ == "__main__":
    show(measure())
