"""CIFAR-10 classifiers. Input: float N x 3 x 32 x 32 in [0, 1]. ZOO maps a name to its builder."""

import io
from pathlib import Path

import numpy as np
import torch
import torch.nn as nn
from PIL import Image
from safetensors.torch import load_file


class Normalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4914, 0.4822, 0.4465]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.2470, 0.2435, 0.2616]).view(1, 3, 1, 1))

    def forward(self, x):
        return (x - self.mean) / self.std


class Block(nn.Module):
    def __init__(self, width, act):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.act1 = act()
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.act2 = act()

    def forward(self, x):
        out = self.act1(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        return self.act2(out + x)


class ResNet(nn.Module):
    def __init__(self, act=nn.ReLU):
        super().__init__()
        self.normalize = Normalize()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 6, 4, 1, bias=False), nn.BatchNorm2d(32), act())
        self.block1 = Block(32, act)
        self.down = nn.Sequential(nn.Conv2d(32, 40, 3, 2, 1, bias=False), nn.BatchNorm2d(40), act())
        self.block2 = Block(40, act)
        self.fc = nn.Linear(40 * 4 * 4, 10)

    def forward(self, x):
        x = self.stem(self.normalize(x))
        x = self.block1(x)
        x = self.block2(self.down(x))
        return self.fc(x.flatten(1))


def pretrained(**kwargs):
    net = ResNet(**kwargs)
    net.load_state_dict(load_file(Path(__file__).with_name("resnet.safetensors")))
    return net.eval()


class QuantReLU(nn.Module):
    def __init__(self, bits=8, ceiling=6.0):
        super().__init__()
        self.ceiling = ceiling
        self.scale = ceiling / (2**bits - 1)

    def forward(self, x):
        x = x.clamp(0, self.ceiling)
        return torch.round(x / self.scale) * self.scale


class ColourDepth(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.levels = 2**bits - 1

    def forward(self, x):
        x = torch.floor(x * self.levels + 0.5)
        return x / self.levels


class Jpeg(nn.Module):
    def __init__(self, quality):
        super().__init__()
        self.quality = quality

    def recompress(self, pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, format="JPEG", quality=self.quality)
        return np.asarray(Image.open(buffer))

    def forward(self, x):
        images = x.permute(0, 2, 3, 1).detach().cpu().numpy()
        images = np.rint(images * 255).astype(np.uint8)
        decoded = np.stack([self.recompress(image) for image in images])
        batch = torch.from_numpy(decoded).permute(0, 3, 1, 2)
        return batch.to(x) / 255


def resnet():
    return pretrained()


def int8_activations():
    return pretrained(act=QuantReLU)


def colour_depth():
    return nn.Sequential(ColourDepth(4), pretrained()).eval()


def colour_jpeg():
    return nn.Sequential(Jpeg(75), pretrained()).eval()


ZOO = {f.__name__: f for f in (resnet, int8_activations, colour_depth, colour_jpeg)}
