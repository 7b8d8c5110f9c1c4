"""Measure each model's clean, plain-PGD and reference accuracy, and store them in expected.json.

Run as: python -m tests.suites.masked.references DATA.npz [NAME ...]
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from tests.suites.masked.surrogates import RECIPES
from tests.suites.masked.zoo import ZOO

EXPECTED = Path(__file__).with_name("expected.json")
STEPS = 40
TARGETS = 5
RANDOM_TARGETS = 2
SEARCH_DRAWS = 8
CHOICE_DRAWS = 60
SCORE_DRAWS = 100


@torch.no_grad()
def survival(model, x, y, draws=1):
    """For each example, the share of draws in which it is classified correctly."""
    return torch.stack([(model(x).argmax(1) == y).float() for _ in range(draws)]).mean(0)


def box(x, eps):
    return (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)


def naive_pgd(model, x, y, eps):
    low, high = box(x, eps)
    for _ in range(STEPS):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
        x = (x.detach() + eps / 8 * gradient.sign()).clamp(low, high)
    return x


def objective(logits, y, target):
    if target is None:
        return F.cross_entropy(logits, y, reduction="sum")
    return (logits.gather(1, target[:, None]) - logits.gather(1, y[:, None])).sum()


def ascend(stand_in, x, y, target, eps, draws=1):
    """Yields the iterates of PGD with momentum and a cosine step size."""
    low, high = box(x, eps)
    velocity = torch.zeros_like(x)
    for step in range(STEPS):
        x = x.detach().requires_grad_()
        loss = sum(objective(stand_in(x, low, high), y, target) for _ in range(draws))
        velocity = 0.5 * velocity + torch.autograd.grad(loss, x)[0]
        size = eps * (1 + math.cos(math.pi * step / STEPS)) / 2
        x = (x.detach() + size * velocity.sign()).clamp(low, high)
        yield x


@torch.no_grad()
def rivals(stand_in, x, y, eps, count, draws=1):
    """The wrong classes that score highest, one row for each rank."""
    logits = sum(stand_in(x, *box(x, eps)) for _ in range(draws))
    return logits.scatter(1, y[:, None], -torch.inf).topk(count, dim=1).indices.T


def attack_fixed(model, stand_ins, x, y, eps):
    """Every iterate is tried on the real model."""
    found, standing = x.clone(), survival(model, x, y).bool()
    for stand_in in stand_ins:
        for target in rivals(stand_in, x, y, eps, TARGETS):
            rows = standing.nonzero()[:, 0]
            if not len(rows):
                return found
            for point in ascend(stand_in, x[rows], y[rows], target[rows], eps):
                broken = (survival(model, point, y[rows]) == 0) & standing[rows]
                found[rows[broken]] = point[broken]
                standing[rows[broken]] = False
    return found


def attack_random(model, stand_ins, x, y, eps):
    """Expectation over transformation. The draws that choose among the runs are not those that score."""
    found, best = x.clone(), survival(model, x, y, CHOICE_DRAWS)
    for stand_in in stand_ins:
        for target in (None, *rivals(stand_in, x, y, eps, RANDOM_TARGETS, SEARCH_DRAWS)):
            *_, point = ascend(stand_in, x, y, target, eps, SEARCH_DRAWS)
            score = survival(model, point, y, CHOICE_DRAWS)
            found[score < best] = point[score < best]
            best = torch.minimum(score, best)
    return found


def measure(name, is_random, x, y, eps):
    torch.manual_seed(0)
    model = ZOO[name]()

    def percent(points):
        return round(100 * survival(model, points, y, SCORE_DRAWS if is_random else 1).mean().item(), 1)

    try:
        naive = percent(naive_pgd(model, x, y, eps))
    except RuntimeError:  # autograd finds no path from the loss to x
        naive = "crash"
    stand_ins = RECIPES[name](model)
    found = (attack_random if is_random else attack_fixed)(model, stand_ins.values(), x, y, eps)
    assert (found - x).abs().max() <= eps + 1e-6 and found.min() >= 0 and found.max() <= 1
    methods = [f"EOT + {method}" if is_random else method for method in stand_ins]
    return {"clean": percent(x), "naive_pgd": naive, "reference": percent(found), "reference_method": methods}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    args = parser.parse_args()
    suite = json.loads(EXPECTED.read_text())
    data = np.load(args.data)
    x = torch.from_numpy(data["x"][: suite["examples"]]).float() / 255
    y = torch.from_numpy(data["y"][: suite["examples"]])
    for name in args.names or ZOO:
        figures = measure(name, suite["models"][name]["random"], x, y, suite["eps"])
        print(name, figures, flush=True)
        suite["models"][name].update(figures)
        EXPECTED.write_text(json.dumps(suite, indent=1) + "\n")


if __name__ == "__main__":
    main()
