"""Split training, beside torchslicer's and beside one process with channels_last."""

import sys
import time
from pathlib import Path

import numpy as np
import torch

from rig import Rig
from speed.materials import result_of, seconds_of
from splitaudit_common.models.compact import compact_cnn

SHARE, TURNS = 0.25, 3


def _unsplit(pixels, labels):
    model = compact_cnn().to(memory_format=torch.channels_last)
    adam, inputs = (
        torch.optim.Adam(model.parameters(), 3e-3),
        torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255,
    )

    def epoch():
        for batch, truth in zip(inputs.split(128), torch.from_numpy(labels).split(128), strict=True):
            adam.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), truth).backward()
            adam.step()

    return len(labels) / seconds_of(epoch, 2)[1]


def _split(site, count, seed):
    moments = {}
    site.fleet.progress = lambda label, share: moments.update({(label[:8], share): time.perf_counter()})
    site.train(epochs=2, seed=seed)
    return count / (moments["Training", 1] - moments["Training", 0.5])


def against_torchslicer(materials):
    """Each warms up with one epoch, and the second is timed. Ours includes storing the first one's states."""
    images, arrays = materials.train.first(SHARE), materials.scratch / "train.npz"
    np.savez(arrays, x_train=images.pixels, y_train=images.labels)
    baseline = Path(__file__).with_name("torchslicer_baseline.py")
    with Rig(materials.site("site", SHARE)) as rig:
        # In turn, since a machine's speed drifts.
        turns = [
            (
                _split(rig.site, len(images), seed),
                result_of(baseline, arrays)["images_per_second"],
                _unsplit(images.pixels, images.labels),
            )
            for seed in range(TURNS)
        ]
    print(*(" ".join(f"{speed:.0f}" for speed in turn) for turn in turns), sep="; ", file=sys.stderr)
    ours, theirs, unsplit = np.median(turns, axis=0)
    yield "Split training, beside torchslicer 0.2.0", ours, theirs, "images/s"
    yield "Split training, beside unsplit `channels_last`", ours, unsplit, "images/s"
