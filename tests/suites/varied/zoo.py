"""Fashion-MNIST classifiers around one robust net. ZOO maps a name to its builder."""

from functools import partial

import torch

from tests.suites.fashion.zoo import BitDepth, Classifier, robust
from tests.suites.varied import stages, wholes


def _behind(stage):
    return Classifier(stage, robust()).eval()


def _around(whole):
    return wholes.Around(whole, robust()).eval()


def dynamic_int8():
    return torch.ao.quantization.quantize_dynamic(robust(), {torch.nn.Linear})


def traced():
    return torch.jit.trace(torch.nn.Sequential(BitDepth(3), robust()).eval(), torch.rand(2, 1, 28, 28))


def compiled():
    return torch.compile(torch.nn.Sequential(BitDepth(3), robust()).eval(), backend="eager")


ZOO = {
    **{stage.__name__: partial(_behind, stage) for stage in (*stages.MASKED, *stages.RANDOM, *stages.HEALTHY)},
    **{whole.__name__: partial(_around, whole) for whole in (*wholes.MASKED, *wholes.RANDOM, *wholes.HEALTHY)},
    **{build.__name__: build for build in (dynamic_int8, traced, compiled)},
}
RANDOM = {each.__name__ for each in (*stages.RANDOM, *wholes.RANDOM)}
HEALTHY = {each.__name__ for each in (*stages.HEALTHY, *wholes.HEALTHY)}
