"""Each form of model, input and label gives the clean case's result."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.sparse import csr_array
from torch import nn
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from gradsight import GradsightWarning
from tests.audit.toys import (
    EPS,
    Wrapped,
    assert_exact,
    assert_same,
    audit,
    clean_case,
    examples,
    linear,
    pixels,
    survivors,
)

pytestmark = pytest.mark.filterwarnings("error::gradsight.GradsightWarning")
X, Y = examples()


def test_clean_case_matches_the_closed_form():
    result = clean_case()
    assert_exact(result)
    assert 0 < result.robust_accuracy < result.clean_accuracy
    assert (result.verdict, result.findings) == ("sound", ())
    assert result.robust_accuracy == (linear()(result.adversarial).argmax(1) == Y).double().mean()
    assert "at most" in repr(result)


OUTPUTS = {
    "tuple": lambda z: (z, z.mean()),
    "features first": lambda z: (-z.repeat(1, 2), z),
    "loss first": lambda z: [z.sum(), z],
    "dict": lambda z: {"hidden": -z, "logits": z},
    "dict with other names": lambda z: {"label": z.argmax(1), "y_hat": z},
    "named tuple": lambda z: namedtuple("Output", "aux logits")(-z, z),
    "object": lambda z: SimpleNamespace(logits=z),
    "probabilities": lambda z: z.softmax(1),
    "log probabilities": lambda z: z.log_softmax(1),
    "pooled map": lambda z: z[:, :, None, None],
    "squeezed": lambda z: z.squeeze(),
    "numpy": lambda z: z.detach().numpy(),
}


@pytest.mark.parametrize("form", OUTPUTS)
def test_output_forms(form):
    assert_exact(audit(Wrapped(OUTPUTS[form]), X, Y))


@pytest.mark.parametrize(
    ("single", "reading"),
    [
        (lambda z: z[:, 1] - z[:, 0], "logit"),
        (lambda z: z[:, 1:] - z[:, :1], "logit"),
        (lambda z: (z[:, 1:] - z[:, :1]).sigmoid(), "probability"),
    ],
)
def test_single_output_for_two_classes(single, reading):
    result = audit(Wrapped(single, classes=2), *examples(classes=2))
    assert_exact(result, classes=2)
    assert any(reading in note for note in result.notes)


def test_logits_that_happen_to_look_like_probabilities():
    model = Wrapped(lambda z: z[:, 1] - z[:, 0], classes=2)
    x = pixels(200) / 255
    x = x[(model(x) > 0) & (model(x) < 0.5)]
    assert audit(model, x, torch.ones(len(x))).clean_accuracy == 1


def test_ambiguous_outputs_without_labels_warn():
    with pytest.warns(GradsightWarning) as caught:
        audit(Wrapped(lambda z: (z, -z)), X)
    assert any("output[0]" in str(warning.message) for warning in caught)


INPUTS = {
    "numpy": X.numpy(),
    "uint8": pixels(),
    "numpy uint8": pixels().numpy(),
    "float64": X.double(),
    "requires grad": X.clone().requires_grad_(),
    "reversed big-endian": X.numpy()[::-1].astype(">f4")[::-1],
    "nested lists": X.tolist(),
    "list of tensors": list(X),
    "images": [Image.fromarray(image[0].numpy()) for image in pixels()],
}


@pytest.mark.parametrize("form", INPUTS)
def test_input_forms(form):
    assert_same(audit(linear(), INPUTS[form], Y), clean_case())


LABELS = {
    "one-hot": one_hot(Y).float(),
    "boolean one-hot": one_hot(Y).bool().numpy(),
    "column": Y[:, None],
    "int32": Y.int(),
    "uint16": Y.numpy().astype("uint16"),
    "whole floats": Y.double().numpy(),
    "list": Y.tolist(),
}


@pytest.mark.parametrize("form", LABELS)
def test_label_forms(form):
    assert_same(audit(linear(), X, LABELS[form]), clean_case())


def test_table_of_features():
    rows = range(100, 124)
    result = audit(linear(), pd.DataFrame(X.flatten(1).numpy(), index=rows), pd.Series(Y.numpy(), index=rows))
    assert result.adversarial.shape == (24, 12)
    assert_exact(result)


def test_sparse_features():
    assert_exact(audit(linear(), csr_array(X.flatten(1).numpy()), Y))


class OnePass(IterableDataset):
    def __init__(self):
        self.items = ({"image": x, "label": int(y)} for x, y in zip(X, Y, strict=True))

    def __iter__(self):
        return self.items


DATASETS = {
    "dataset": lambda: TensorDataset(X, Y),
    "pairs": lambda: [(x.numpy(), y) for x, y in zip(pixels(), one_hot(Y), strict=True)],
    "loader": lambda: DataLoader(TensorDataset(X, Y), 5),
    "shuffled and dropping": lambda: DataLoader(TensorDataset(X, Y), 7, shuffle=True, drop_last=True),
    "subset": lambda: DataLoader(TensorDataset(*examples(32)), 7, sampler=SubsetRandomSampler(range(24))),
    "unbatched": lambda: DataLoader(TensorDataset(X, Y), None),
    "one pass": OnePass,
    "loader of one pass": lambda: DataLoader(OnePass(), 5),
}


@pytest.mark.parametrize("form", DATASETS)
def test_datasets(form):
    assert_same(audit(linear(), DATASETS[form]()), clean_case())


def test_float64_model_is_attacked_in_float64():
    result = audit(linear().double(), X, Y)
    assert result.adversarial.dtype == torch.float64
    assert_exact(result)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    model = linear().to(dtype)
    result = audit(model, X.to(dtype), Y)
    assert (result.verdict, model[1].weight.dtype) == ("sound", dtype)
    assert result.robust.tolist() == (model(result.adversarial.to(dtype)).argmax(1) == Y).tolist()
    assert (result.robust.bool() != survivors(X, Y)).sum() <= (dtype == torch.bfloat16)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_switched_off_by_the_caller(mode):
    with mode():
        model = linear()
        weight = model[1].weight
        result = audit(model, *examples())
        assert not torch.is_grad_enabled()
    assert model[1].weight is weight
    assert_same(result, clean_case())


def test_model_that_writes_to_its_input():
    x = X.clone()
    assert_exact(audit(Wrapped(before=lambda x: x.sub_(1) + 1), x, Y))
    assert torch.equal(x, X)


def test_other_bounds():
    result = audit(Wrapped(before=lambda x: (x + 1) / 2), 2 * X - 1, Y, eps=2 * EPS, bounds=(-1, 1))
    assert torch.equal(result.robust.bool(), survivors(X, Y))


def test_uint8_stays_unscaled_under_bounds_of_255():
    result = audit(Wrapped(before=lambda x: x / 255), pixels(), Y, eps=255 * EPS, bounds=(0, 255))
    assert torch.equal(result.robust.bool(), survivors(X, Y))


def test_per_feature_bounds():
    low, high = X.amin(0), X.amax(0)
    result = audit(linear(), X, Y, eps=0.1, bounds=(low.numpy(), high[None]))
    assert ((result.adversarial >= low) & (result.adversarial <= high)).all()
    assert torch.equal(result.robust.bool(), survivors(X, Y, 0.1, low=low, high=high))


def test_per_channel_bounds():
    offsets = torch.tensor([0.0, 2.0, 4.0])
    model = Wrapped(before=lambda x: x - offsets[:, None, None])
    result = audit(model, X.reshape(24, 3, 2, 2) + offsets[:, None, None], Y, bounds=(offsets, offsets + 1))
    assert torch.equal(result.robust.bool(), survivors(X, Y))


def test_no_bounds():
    result = audit(linear(), X, Y, bounds=None)
    assert torch.equal(result.robust.bool(), survivors(X, Y, low=-np.inf, high=np.inf))
    assert result.settings.bounds == (None, None)


def test_l2_and_a_single_example():
    result = audit(linear(), X[1:2], Y[1:2], eps=2, norm="l2")
    assert (result.adversarial - X[1:2]).norm() <= 2 + 1e-5
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def test_no_labels():
    with pytest.warns(GradsightWarning, match="own predictions") as caught:
        result = audit(linear(), X)
    assert caught[0].filename.endswith("toys.py")
    assert (result.clean_accuracy, result.settings.labels) == (1, "predicted")
    assert torch.equal(result.robust.bool(), survivors(X, linear()(X).argmax(1)))


def test_nothing_left_to_attack():
    with pytest.warns(GradsightWarning, match="Nothing is left to attack"):
        result = audit(linear(), X, linear()(X).argmin(1))
    assert result.clean_accuracy == result.robust_accuracy == 0
    assert result.adversarial.shape == X.shape


def test_accuracy_near_chance():
    with pytest.warns(GradsightWarning, match="chance.*weights.*normalisation.*labels"):
        audit(linear(), X, torch.arange(24) % 3)


def test_eps_that_spans_the_data():
    with pytest.warns(GradsightWarning, match="1/255"):
        audit(linear(), X, Y, eps=1)


def test_curve_and_classes():
    result = audit(linear(), X, Y, eps=[0.1, 0, "1/25"], classes="abc", batch_size=10)
    exact = [(eps, survivors(X, Y, eps).double().mean()) for eps in (0, EPS, 0.1)]
    assert [(point.eps, point.robust_accuracy) for point in result.curve] == exact
    assert result.robust_accuracy == exact[-1][1]
    assert [(row.name, row.examples, row.robust_accuracy) for row in result.per_class] == [
        (name, (label == Y).sum(), survivors(X, Y, 0.1)[label == Y].double().mean()) for label, name in enumerate("abc")
    ]


def test_model_never_sees_more_than_a_sample_or_a_batch():
    sizes = {}
    for count in (200, 600):
        seen = []
        model = nn.Sequential(linear())
        model.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(len(inputs[0])))
        audit(model, *examples(count), batch_size=100)
        sizes[count] = max(seen)
    assert sizes[600] <= 1.3 * sizes[200]
