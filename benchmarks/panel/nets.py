"""Five small architectures. Each ends in a `last` block and a linear `head`."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, first, middle, last, width):
        super().__init__()
        self.first, self.middle, self.last, self.head = first, middle, last, nn.Linear(width, 10)

    def features(self, x):
        return self.last(self.middle(self.first(x)))

    def forward(self, x):
        return self.head(self.features(x))


def _convolution(inputs, outputs, norm=nn.BatchNorm2d, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1), norm(outputs), nn.ReLU())


def _pooled(*layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def compact(channels, side, norm=nn.BatchNorm2d):
    """The paper's, at half the width."""
    first, middle = (
        nn.Sequential(_convolution(*widths, norm), nn.MaxPool2d(2)) for widths in ((channels, 16), (16, 32))
    )
    return Net(first, middle, _pooled(_convolution(32, 64, norm), nn.MaxPool2d(2)), 64)


def groupnorm(channels, side):
    return compact(channels, side, lambda width: nn.GroupNorm(4, width))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(_convolution(width, width), *_convolution(width, width)[:2])

    def forward(self, x):
        return torch.relu(x + self.inner(x))


def residual(channels, side):
    first = _convolution(channels, 16, stride=side // 8)
    middle = nn.Sequential(Residual(16), _convolution(16, 40, stride=2))
    return Net(first, middle, _pooled(Residual(40)), 40)


def mlp(channels, side):
    def layer(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())

    first = nn.Sequential(nn.Flatten(), layer(channels * side * side, 192))
    return Net(first, layer(192, 128), layer(128, 64), 64)


class Patches(nn.Module):
    def __init__(self, channels, side, width):
        super().__init__()
        self.embed = nn.Conv2d(channels, width, side // 4, side // 4)
        self.position = nn.Parameter(0.2 * torch.randn(1, 16, width))

    def forward(self, x):
        return self.embed(x).flatten(2).transpose(1, 2) + self.position


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def vit(channels, side, width=32):
    middle, last = (
        nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
        for _ in range(2)
    )
    return Net(
        Patches(channels, side, width), middle, nn.Sequential(last, nn.LayerNorm(width), Mean()), width
    )


ARCHITECTURES = {each.__name__: each for each in (compact, residual, mlp, groupnorm, vit)}
