"""Classifying image files through the edge and the server, beside one tuned process that decodes the same."""

import io
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import splitaudit
from rig import Rig
from speed.checkpoints import loaded
from speed.cifar import MEAN, STD
from speed.echo import round_trip_ms
from speed.materials import seconds_of
from splitaudit.cluster.local import classify_files
from splitaudit_common.models.compact import compact_cnn

SINGLES, TURNS = 2000, 20


def _unsplit(checkpoint):
    model = loaded(compact_cnn, checkpoint).to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))

    @torch.inference_mode()
    def classify(contents):
        pixels = np.stack([Image.open(io.BytesIO(each)).convert("RGB") for each in contents])
        inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().div_(255).sub_(mean).div_(std)
        return model(inputs).softmax(1).max(1).indices.tolist()

    return classify


def _median_ms(*actions, pause=0):
    """Of each. They take turns of many calls, so that both are warm and both meet the machine's drift."""
    times = [[] for _ in actions]
    for _ in range(TURNS):
        for action, own in zip(actions, times, strict=True):
            own += [(pause and time.sleep(pause)) or seconds_of(action)[0] for _ in range(SINGLES // TURNS)]
    return 1000 * np.median(times, axis=1)


def against_unsplit(materials):
    files = []
    for number, content in enumerate(materials.test.encoded("jpeg")):
        files.append(materials.scratch / f"{number}.jpg")
        files[-1].write_bytes(content)
    unsplit, one = _unsplit(materials.checkpoints.compact()), files[0].read_bytes()

    def stream(size):
        return [
            n
            for at in range(0, len(files), size)
            for n in unsplit(map(Path.read_bytes, files[at : at + size]))
        ]

    size = min((32, 64, 128), key=lambda size: seconds_of(lambda: stream(size)))
    with Rig(materials.site("site", 0.2)) as rig:
        config, classes = (
            rig.folder / "edge-1" / "node.toml",
            rig.site.attest().nodes["server"].measurement.classes,
        )
        assert [classes.index(each.label) for each in classify_files(config, files).predictions] == stream(64)
        # In turn, since a machine's speed drifts.
        turns = [
            seconds_of(lambda: classify_files(config, files)) + seconds_of(lambda: stream(size))
            for _ in range(5)
        ]
        ours, baseline = np.median(turns, axis=0)
        yield "Streaming inference", len(files) / ours, len(files) / baseline, "images/s"
        with splitaudit.Classifier(config) as classify, ThreadPoolExecutor(1) as pool:
            singles = (lambda: classify([("image", one)]), lambda: unsplit([one]))
            idle, alone = _median_ms(*singles)
            yield "One image, median", idle, alone, "ms"
            yield "One image every 10 ms, median", *_median_ms(*singles, pause=0.01), "ms"
            trips = 2 * round_trip_ms(config, SINGLES)
            yield "What one image adds, beside two empty gRPC round trips", idle - alone, trips, "ms"
            begun, during = threading.Event(), []
            rig.site.fleet.progress = lambda label, _: label == "Recalibrating" and begun.set()
            audit = pool.submit(rig.site.audit)
            begun.wait()
            while not audit.done():
                during += seconds_of(lambda: classify([("image", one)]))
            audit.result()
    yield "One image during an audit, median, beside idle", 1000 * statistics.median(during), idle, "ms"
    yield "One image during an audit, 99th percentile", 1000 * np.percentile(during, 99), idle, "ms"
