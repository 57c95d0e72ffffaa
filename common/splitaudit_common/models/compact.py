"""Builds the paper's network: BatchNorm blocks of 32 and 64 channels on the edge, and 128 on the server."""

from collections import OrderedDict

from torch import nn

NAME, PERCEPTRON = "compact-cnn", "mlp"
CUT = "block2"


def _block(inputs: int, outputs: int) -> nn.Sequential:
    block = nn.Sequential()
    block.add_module("conv", nn.Conv2d(inputs, outputs, kernel_size=3, padding=1))
    block.add_module("bn", nn.BatchNorm2d(outputs))
    block.add_module("relu", nn.ReLU())
    block.add_module("pool", nn.MaxPool2d(kernel_size=2))
    return block


def compact_cnn(num_classes: int = 10, in_channels: int = 3) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, width in enumerate((32, 64, 128), start=1):
        layers[f"block{number}"] = _block(in_channels, width)
        in_channels = width
    layers["head"] = head = nn.Sequential()
    head.add_module("pool", nn.AdaptiveAvgPool2d(1))
    head.add_module("flatten", nn.Flatten())
    head.add_module("fc", nn.Linear(in_channels, num_classes))
    return nn.Sequential(layers)


def perceptron(num_classes: int, features: int, width: int = 64) -> nn.Module:
    """Returns a small network for rows of numbers. Its first layer brings every column to one scale."""

    def block(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU())

    layers = {"scale": nn.BatchNorm1d(features), "block1": block(features), "block2": block(width)}
    return nn.Sequential(OrderedDict(layers | {"head": nn.Linear(width, num_classes)}))
