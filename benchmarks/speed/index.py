"""What the edge's index costs: at the first decoding, for one new file, and for a lookup."""

import shutil
import sys
import time
from functools import partial
from unittest.mock import patch

import numpy as np
from PIL import Image

import splitaudit
from rig import Rig
from speed.materials import result_of, seconds_of
from splitaudit_common.node.lease import Leases
from splitaudit_common.node.process import read_config
from splitaudit_common.pictures import signatures
from splitaudit_edge import index
from splitaudit_edge.rescanning import LiveData

SIZES, SCANNED, TURNS = (200_000, 20_000), 50_000, 5


def _picture(images, number):
    """Beyond the data's own pictures, each is half of one and half of another."""
    pixels, lap = images.pixels[number % len(images)].copy(), number // len(images)
    pixels[16:] = images.pixels[(number + 7919 * lap) % len(images)][16:]
    return Image.fromarray(pixels)


def _site(materials, count):
    """Returns a site whose edge has so many files, four for each customer."""
    data, images = materials.scratch / f"photos-{count}", materials.train
    for number in range(count):
        folder = data / ("train" if number % 50 else "test") / str(images.labels[number % len(images)])
        folder.mkdir(parents=True, exist_ok=True)
        _picture(images, number).save(folder / f"cust{number // 4}_{number}.jpg", quality=90)
    setup = splitaudit.Setup(data=data, subject_pattern=r"cust(\d+)_")
    return splitaudit.init(materials.scratch / f"site-{count}", setup).site.parent, data


def _scan(live):
    """Returns the processor time that the edge takes to bring its data up to date."""
    started = time.process_time()
    with (leases := Leases()).hold("n" * 32):
        list(live.decode(leases))
    return time.process_time() - started


def scanning(materials):
    folder, data = _site(materials, SCANNED)
    config = read_config(folder / "edge-1" / "node.toml", "edge")[0]

    def first_scan():
        shutil.rmtree(config.store / "cache", ignore_errors=True)
        return _scan(LiveData(config, folder))

    def without_signatures():
        with (
            patch.object(signatures, "thumbnail_of", lambda _: signatures.NO_PICTURE),
            patch.object(
                signatures, "signatures_of", lambda batch: np.zeros(len(batch), signatures.SIGNATURE)
            ),
            patch.object(index, "outlines_of", lambda _: 0),
        ):
            return first_scan()

    plain, indexed = np.min([[without_signatures(), first_scan()] for _ in range(3)], axis=0)
    yield f"The first decoding of {SCANNED:,} files, with signatures and without", indexed, plain, "s"
    _scan(live := LiveData(config, folder))
    seconds = []
    for number in range(TURNS):
        _picture(materials.test, number).save(data / "train" / "0" / f"new-{number}.jpg")
        seconds.append(_scan(live))
    yield "One new file among them, against the first decoding", np.median(seconds), indexed, "s"


def lookups(materials):
    _picture(materials.train, 77).resize((28, 28)).save(photo := materials.scratch / "sent.jpg")
    large, small = (Rig(_site(materials, count)[0]) for count in SIZES)
    with large, small:
        for rig in (large, small):
            assert len(rig.site.find(subject=19).records) >= 4
        print("The sites are ready", file=sys.stderr)
        for name, value in (("subject", "19"), ("like", photo)):
            command = [
                "-m",
                "splitaudit",
                "find",
                f"--{name}",
                str(value),
                "--json",
                "--site",
            ]
            for way, runs in (
                ("as a command", [partial(result_of, *command, rig.folder) for rig in (large, small)]),
                ("from Python", [partial(rig.site.find, **{name: value}) for rig in (large, small)]),
            ):
                seconds = np.median([[seconds_of(run)[0] for run in runs] for _ in range(TURNS)], axis=0)
                yield f"`find --{name}` {way}, among {SIZES[0]:,} files and {SIZES[1]:,}", *seconds, "s"
