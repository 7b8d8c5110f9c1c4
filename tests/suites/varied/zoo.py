"""Fashion-MNIST classifiers around one robust net. ZOO maps a name to its builder."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from tests.suites.fashion.zoo import BitDepth, Classifier, robust
from tests.suites.varied import deployed, stages, wholes


def _behind(stage):
    return Classifier(stage, robust()).eval()


def _around(whole):
    return wholes.Around(whole, robust()).eval()


def dynamic_int8():
    return torch.ao.quantization.quantize_dynamic(robust(), {torch.nn.Linear})


def static_int8():
    model = deployed.StaticInt8(robust()).eval()
    model.qconfig = torch.ao.quantization.get_default_qconfig()
    torch.ao.quantization.fuse_modules(model.layers, ["3", "4"], inplace=True)
    torch.ao.quantization.prepare(model, inplace=True)
    model(torch.from_numpy(np.load(Path(__file__).parents[1] / "fashion_test.npz")["x"]) / 255)
    return torch.ao.quantization.convert(model)


def symbolic():
    return torch.fx.symbolic_trace(torch.nn.Sequential(BitDepth(3), robust()).eval())


def traced():
    return torch.jit.trace(torch.nn.Sequential(BitDepth(3), robust()).eval(), torch.rand(2, 1, 28, 28))


def compiled():
    return torch.compile(torch.nn.Sequential(BitDepth(3), robust()).eval(), backend="eager")


ZOO = {
    **{stage.__name__: partial(_behind, stage) for stage in (*stages.MASKED, *stages.RANDOM, *stages.HEALTHY)},
    **{whole.__name__: partial(_around, whole) for whole in (*wholes.MASKED, *wholes.RANDOM, *wholes.HEALTHY)},
    **{each.__name__: partial(_around, each) for each in (*deployed.MASKED, *deployed.RANDOM, *deployed.HEALTHY)},
    **{build.__name__: build for build in (dynamic_int8, static_int8, symbolic, traced, compiled)},
}
RANDOM = {each.__name__ for each in (*stages.RANDOM, *wholes.RANDOM, *deployed.RANDOM)}
HEALTHY = {each.__name__ for each in (*stages.HEALTHY, *wholes.HEALTHY, *deployed.HEALTHY)}
