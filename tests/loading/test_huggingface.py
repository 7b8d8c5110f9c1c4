import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from gradsight import GradsightError
from gradsight.loading import load_data, load_model

transformers = pytest.importorskip("transformers")

LABELS = ["tabby, tabby cat", "espresso", "Border collie"]
NORMALISED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
PROCESSORS = {
    "ConvNextImageProcessor": {"size": {"shortest_edge": 16}, "crop_pct": 0.8, **NORMALISED},
    "ViTImageProcessor": {"size": {"height": 16, "width": 16}, **NORMALISED},
    "MobileViTImageProcessor": {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}},
    "EfficientNetImageProcessor": {"size": {"height": 16, "width": 16}, "rescale_offset": True, **NORMALISED},
}


def make_model(processor, head=True):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(LABELS)))
    network = (transformers.ResNetForImageClassification if head else transformers.ResNetModel)(config).eval()
    network.save_pretrained("tiny")
    settings = {"image_processor_type": processor, **PROCESSORS[processor]}
    Path("tiny/preprocessor_config.json").write_text(json.dumps(settings))
    return network


@pytest.mark.parametrize("processor", PROCESSORS)
def test_photographs_give_the_logits_of_the_models_own_pipeline(processor):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    network, random = make_model(processor), np.random.default_rng(0)
    photos = [random.integers(0, 256, shape, np.uint8) for shape in [(30, 50, 3), (40, 25), (33, 33, 4)]]
    for name, photo in zip(["1", "border_collie", "tabby cat"], photos, strict=True):
        Path("photos", name).mkdir(parents=True)
        Image.fromarray(photo).save(f"photos/{name}/a.png")
    loaded = load_model("hf:tiny")
    x, y = load_data("photos", model=loaded).tensors()

    images = [Image.fromarray(photo).convert("RGB") for photo in photos]
    expected = network(**AutoImageProcessor.from_pretrained("tiny")(images, return_tensors="pt")).logits
    assert_close(loaded.model(x), expected, atol=1e-4, rtol=1e-4)
    assert x.shape == (3, 3, 16, 16) and y.tolist() == [1, 2, 0]
    assert not any(module.training for module in loaded.model.modules())


def test_arrays_are_resized_only_if_they_are_not_the_models_size(x):
    make_model("ConvNextImageProcessor")
    loaded = load_model("hf:tiny")
    np.save("small.npy", x.transpose(0, 2, 3, 1) / 255)
    resized = load_data("small.npy", model=loaded).x[:]
    assert np.array_equal(resized[0].permute(1, 2, 0), loaded.prepare(Image.fromarray(x[0].transpose(1, 2, 0))))
    torch.save(resized, "ready.pt")
    assert torch.equal(load_data("ready.pt", model=loaded).x[:], resized)


def test_a_defence_in_front_keeps_the_classes_and_the_crop():
    make_model("ConvNextImageProcessor")
    Path("defended.py").write_text(
        "import torch, gradsight.loading\n"
        "base = gradsight.loading.load_model('hf:tiny')\n"
        "model = torch.nn.Sequential(torch.nn.ReLU(), base.model)\n"
        "model.classes, model.prepare_image = base.classes, base.prepare\n"
    )
    Path("photos/espresso").mkdir(parents=True)
    Image.new("P", (50, 30)).save("photos/espresso/a.gif")
    examples = load_data("photos", model=load_model("defended.py:model"))
    assert examples.x[:].shape == (1, 3, 16, 16) and examples.y.tolist() == [1]


def test_what_is_no_trained_classifier():
    make_model("ViTImageProcessor", head=False)
    Path("empty").mkdir()
    for spec, message in [("hf:tiny", "no trained weights for classifier"), ("hf:empty", "hf:empty"), ("tiny", "hf:")]:
        with pytest.raises(GradsightError, match=message):
            load_model(spec)
    with pytest.raises(GradsightError, match="already normalises"):
        load_model("hf:tiny", normalize=([0.5], [0.5]))
