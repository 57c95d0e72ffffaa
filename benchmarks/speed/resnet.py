"""ResNet-20 for CIFAR-10, after section 4.2 of He et al., "Deep Residual Learning for Image Recognition"."""

from collections import OrderedDict

from torch import nn
from torch.nn import functional


def _convolution(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.added = outputs - inputs
        self.conv1 = _convolution(inputs, outputs, stride=2 if self.added else 1)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x):
        residual = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)))))
        if self.added:  # option A: a shortcut has no weights, so it skips pixels and adds channels of zeros
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added))
        return functional.relu(residual + x)


def resnet20():
    layers = OrderedDict(conv=_convolution(3, 16), bn=nn.BatchNorm2d(16), relu=nn.ReLU())
    for number, (inputs, width) in enumerate(((16, 16), (16, 32), (32, 64)), start=1):
        blocks = (Block(each, width) for each in (inputs, width, width))
        layers[f"layer{number}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(64, 10))
    return nn.Sequential(layers)
