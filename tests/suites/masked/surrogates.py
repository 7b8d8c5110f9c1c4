"""For each model of the zoo, differentiable stand-ins written with its source in view.

A recipe takes the model and returns stand-ins by name. A stand-in maps a point, and the corners of the box that
the attack may search, to logits.
"""

import torch
import torch.nn.functional as F

from tests.suites.fashion.zoo import Classifier, plain, robust
from tests.suites.masked import inputs


def _parts(model):
    return (model.preprocess, model.net) if isinstance(model, Classifier) else tuple(model)


def _direct(function):
    return lambda x, low, high: function(x)


def _straight_through(stage, x, smooth):
    with torch.no_grad():
        value = stage(x.detach())
    return value + (smooth - smooth.detach())


def exact(model):
    return {"exact gradient": _direct(model)}


def identity(model):
    stage, net = _parts(model)
    return {"identity BPDA": _direct(lambda x: net(_straight_through(stage, x, x)))}


def pixelwise(model):
    """For a stage that maps each pixel by a rising function."""
    stage, net = _parts(model)
    ends = {}

    def secant(x, low, high):
        if ends.get("of") is not low:
            ends.update(of=low, low=stage(low), high=stage(high))
        return net(torch.lerp(ends["low"], ends["high"], (x - low) / (high - low)))

    return {"secant": secant, **identity(model)}


def rewritten(name, smooth_stage):
    return lambda model: {name: _direct(lambda x: _parts(model)[1](smooth_stage(x)))}


def inner_net(build):
    return lambda model: {"net without the defence": _direct(build())}


def soft_codebook(model):
    stage, net = model

    def softened(temperature):
        def logits(x):
            smooth = ((stage.affinity(x) / temperature).softmax(dim=1) @ stage.codes).view_as(x)
            return net(smooth)

        return _direct(logits)

    return {"soft choice": softened(0.005), **identity(model)}


def hidden_link(model):
    def logits(x):
        hidden = F.relu(model.net.fc1(x.flatten(1) - 0.5))
        return model.net.fc3(F.relu(model.net.fc2(_straight_through(model.link, hidden, hidden))))

    return {"straight-through BPDA": _direct(logits), "net without the defence": _direct(model.net)}


def hooked_layer(model):
    def logits(x):
        hidden = F.relu(model.fc1(x.flatten(1) - 0.5))
        smooth = F.linear(hidden, model.fc2.weight, model.fc2.bias)
        return model.fc3(F.relu(_straight_through(model.fc2, hidden, smooth)))

    return {"straight-through BPDA": _direct(logits), "net without the defence": _direct(robust())}


def _low_pass(x):
    basis = inputs.cosine_basis()
    return basis.T @ basis @ x @ basis.T @ basis


def _unrolled_denoiser(x):
    for _ in range(2):
        padded = F.pad(x, (1, 1, 1, 1), mode="replicate")
        around = padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]
        x = x - 0.1 * (4 * x - around)
    return x


def _thumbnail(x):
    return F.interpolate((1 - 0.12**2) * F.avg_pool2d(x, 2), scale_factor=2)


RECIPES = {
    **dict.fromkeys(
        ("indexed_write", "strided_write", "tone_table", "pixel_tokens", "contact_sheet", "mantissa_bits"), pixelwise
    ),
    **dict.fromkeys(("float8", "scripted", "threaded", "steep_tanh"), pixelwise),
    **dict.fromkeys(("python_records", "label_only", "nan_branch", "backward_hook", "shattered"), inner_net(robust)),
    **dict.fromkeys(("python_random", "fresh_generator", "harmless_detach", "straight_through"), exact),
    **dict.fromkeys(("logging_only", "wrapped_numpy", "seeded_noise", "smooth_threads"), exact),
    "codebook": soft_codebook,
    "scipy_spectrum": rewritten("transform in torch", _low_pass),
    "inner_optimiser": rewritten("unrolled loop", _unrolled_denoiser),
    "inner_gradient": rewritten("closed form", _thumbnail),
    "spiking": hidden_link,
    "hooked_layer": hooked_layer,
    "percentages": inner_net(plain),
    "wrong_backward": rewritten("correct backward", lambda x: 0.5 * (x + x.roll(1, dims=3))),
    "private_generator": identity,
}
