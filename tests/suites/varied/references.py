"""Write expected.json. The reference attack takes its gradient from the bare net, or from the model if it is healthy.

Run as: python -m tests.suites.varied.references [NAME ...]
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from tests.suites.fashion.zoo import Classifier, robust
from tests.suites.masked.references import SCORE_DRAWS, attack_fixed, attack_random, survival
from tests.suites.varied.zoo import HEALTHY, RANDOM, ZOO

EXAMPLES, EPS = 100, 0.1
CULPRITS = {"dynamic_int8": ["self.fc1(x"], **{name: ["torch.round("] for name in ("symbolic", "traced", "compiled")}}


def stand_ins(name, model):
    net = robust()
    if name in HEALTHY:
        return [lambda x, *_: model(x)]
    through_identity = [lambda x, *_: net(model.preprocess(x.detach()).detach() + x - x.detach())]
    return [lambda x, *_: net(x), *(through_identity if isinstance(model, Classifier) else [])]


def label(name, x, y):
    torch.manual_seed(0)
    model, is_random = ZOO[name](), name in RANDOM
    found = (attack_random if is_random else attack_fixed)(model, stand_ins(name, model), x, y, EPS)
    accuracy = survival(model, found, y, SCORE_DRAWS if is_random else 1).mean().item()
    culprits = [] if name in HEALTHY else CULPRITS.get(name, ["# masks"])
    return {"random": is_random, "culprits": culprits, "reference": round(100 * accuracy, 1)}


if __name__ == "__main__":
    data = np.load(Path(__file__).parents[1] / "fashion_test.npz")
    x, y = torch.from_numpy(data["x"][:EXAMPLES]).float() / 255, torch.from_numpy(data["y"][:EXAMPLES])
    file = Path(__file__).with_name("expected.json")
    models = json.loads(file.read_text())["models"] | {name: label(name, x, y) for name in sys.argv[1:] or ZOO}
    suite = {"data": "fashion_test.npz", "examples": EXAMPLES, "eps": EPS, "models": models}
    file.write_text(json.dumps(suite, indent=1) + "\n")
