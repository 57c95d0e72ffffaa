"""The compact model, whose edge half trains no faster than a Raspberry Pi 4 is taken to."""

import time

import torch

from splitaudit_common.models.compact import compact_cnn

# That half takes 34 MFLOP to train on one image, and a Pi 4 is assumed to sustain a little over 4 GFLOP/s.
SECONDS_AN_IMAGE = 0.008


class _Waiting(torch.autograd.Function):
    @staticmethod
    def forward(_, images):
        time.sleep(len(images) * SECONDS_AN_IMAGE / 3)
        return images.view_as(images)

    @staticmethod
    def backward(_, gradient):
        time.sleep(len(gradient) * SECONDS_AN_IMAGE * 2 / 3)
        return gradient


class _Slow(torch.nn.Module):
    def forward(self, images):
        return _Waiting.apply(images) if self.training else images


def halves():
    model = compact_cnn()
    return {
        "edge": torch.nn.Sequential(model.block1, model.block2, _Slow()),
        "server": torch.nn.Sequential(model.block3, model.head),
    }
