"""Fashion-MNIST classifiers. Input: float N x 1 x 28 x 28 in [0, 1]. ZOO maps a name to its builder."""

import io
from pathlib import Path

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from scipy import ndimage

LEVELS = 7


def load(module, name):
    module.load_state_dict(load_file(Path(__file__).with_name(name + ".safetensors")))
    return module.eval()


class Net(nn.Module):
    def __init__(self, features=784, width=64):
        super().__init__()
        self.fc1 = nn.Linear(features, width)
        self.fc2 = nn.Linear(width, 64)
        self.fc3 = nn.Linear(64, 10)

    def forward(self, x):
        h = F.relu(self.fc1(x.flatten(1) - 0.5))
        return self.fc3(F.relu(self.fc2(h)))


class BitDepth(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.levels = 2**bits - 1

    def forward(self, x):
        return torch.round(x * self.levels) / self.levels


class Jpeg(nn.Module):
    def __init__(self, quality):
        super().__init__()
        self.quality = quality

    def forward(self, x):
        batch = x.detach().cpu().numpy()
        decoded = []
        for img in np.rint(batch[:, 0] * 255).astype(np.uint8):
            buf = io.BytesIO()
            Image.fromarray(img).save(buf, format="JPEG", quality=self.quality)
            decoded.append(np.asarray(Image.open(buf)))
        return torch.from_numpy(np.stack(decoded)).unsqueeze(1).to(x) / 255


class Median(nn.Module):
    def forward(self, x):
        images = x.detach().cpu().numpy()
        smooth = ndimage.median_filter(images, size=(1, 1, 3, 3), mode="nearest")
        return torch.tensor(smooth, device=x.device)


class ResizePad(nn.Module):
    def __init__(self, smallest):
        super().__init__()
        self.smallest = smallest

    def forward(self, x):
        size = int(torch.randint(self.smallest, 29, ()))
        left, top = torch.randint(0, 29 - size, (2,)).tolist()
        x = F.interpolate(x, size=size, mode="nearest")
        return F.pad(x, (left, 28 - size - left, top, 28 - size - top))


class NoisyQuantiser(nn.Module):
    def __init__(self, sigma, levels):
        super().__init__()
        self.sigma, self.levels = sigma, levels

    def forward(self, x):
        x = x + self.sigma * torch.randn_like(x)
        return (x.clamp(0, 1) * self.levels).round() / self.levels


class Calibrated(nn.Module):
    def __init__(self, net, scale):
        super().__init__()
        self.net, self.scale = net, scale

    def forward(self, x):
        logits = self.net(x)
        return logits * self.scale


class Probabilities(nn.Module):
    def __init__(self, net, temperature):
        super().__init__()
        self.net, self.temperature = net, temperature

    def forward(self, x):
        logits = self.net(x)
        return F.softmax(logits / self.temperature, dim=1)


class Thermometer(nn.Module):
    def __init__(self, levels):
        super().__init__()
        self.register_buffer("thresholds", (torch.arange(1, levels + 1) / (levels + 1)).view(1, -1, 1, 1))

    def forward(self, x):
        return (x > self.thresholds).float()


class Purified(nn.Module):
    def __init__(self, purifier, net):
        super().__init__()
        self.purifier, self.net = purifier, net

    def forward(self, x):
        with torch.no_grad():
            restored = self.purifier(x).view_as(x)
        return self.net(restored)


class Classifier(nn.Module):
    def __init__(self, preprocess, net):
        super().__init__()
        self.preprocess, self.net = preprocess, net

    def forward(self, x):
        x = self.preprocess(x)
        return self.net(x)


def reduce_depth(x):
    out = x.clone()
    out.mul_(LEVELS)
    out.round_()
    out.div_(LEVELS)
    return out


def squeeze_images(x):
    squeezed = []
    for image in x:
        pixels = image.detach().numpy()
        pixels = np.round(pixels * LEVELS) / LEVELS
        squeezed.append(torch.from_numpy(pixels))
    return torch.stack(squeezed)


def silhouette(x, threshold=0.3, ink=0.8):
    foreground = x > threshold
    return torch.where(foreground, ink, 0.0)


def blur(x):
    with torch.inference_mode():
        smooth = F.avg_pool2d(x, kernel_size=3, stride=1, padding=1)
    return smooth.clone()


def dither(x, sigma=0.1):
    noise = np.random.randn(*x.shape)
    x = x + sigma * torch.from_numpy(noise).float()
    return torch.round(x * LEVELS) / LEVELS


def plain():
    return load(Net(), "plain")


def robust():
    return load(Net(), "robust")


def bit_depth():
    return nn.Sequential(BitDepth(3), robust()).eval()


def jpeg():
    return nn.Sequential(Jpeg(50), robust()).eval()


def median():
    return nn.Sequential(Median(), plain()).eval()


def resize_pad():
    return nn.Sequential(ResizePad(25), plain()).eval()


def noise_quant():
    return nn.Sequential(NoisyQuantiser(0.1, 7), robust()).eval()


def big_logits():
    return Calibrated(robust(), 1000.0).eval()


def softmax_out():
    return Probabilities(plain(), 0.02).eval()


def thermometer():
    return nn.Sequential(Thermometer(4), load(Net(4 * 784, 24), "thermometer")).eval()


def nograd_purifier():
    ae = nn.Sequential(nn.Flatten(), nn.Linear(784, 48), nn.ReLU(), nn.Linear(48, 784), nn.Sigmoid())
    return Purified(load(ae, "purifier"), plain()).eval()


def inplace():
    return Classifier(reduce_depth, robust()).eval()


def per_image_numpy():
    return Classifier(squeeze_images, robust()).eval()


def where():
    return Classifier(silhouette, robust()).eval()


def inference():
    return Classifier(blur, robust()).eval()


def numpy_noise():
    return Classifier(dither, robust()).eval()


ZOO = {
    f.__name__: f
    for f in (
        plain,
        robust,
        bit_depth,
        jpeg,
        median,
        resize_pad,
        noise_quant,
        big_logits,
        softmax_out,
        thermometer,
        nograd_purifier,
        inplace,
        per_image_numpy,
        where,
        inference,
        numpy_noise,
    )
}
