"""The data, checkpoints and sites that the parts share."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import splitaudit
from speed.checkpoints import Checkpoints
from speed.cifar import Images, rows_of


@dataclass
class Materials:
    train: Images
    test: Images
    checkpoints: Checkpoints
    scratch: Path

    def cifar(self, share=1.0):
        """A folder of Parquet. PNG is lossless, so the nodes see the pixels that the baselines see."""
        folder = self.scratch / f"cifar-{share}"
        folder.mkdir(exist_ok=True)
        for split, images in (("train", self.train), ("test", self.test)):
            table = pa.table({"img": images.pngs, "label": images.labels})
            pq.write_table(table.take(rows_of(images.labels, share)), folder / f"{split}-0.parquet")
        return folder

    def site(self, name, share=1.0, **setup):
        setup = {"checkpoint": self.checkpoints.compact(), "data": self.cifar(share)} | setup
        return splitaudit.init(self.scratch / name, splitaudit.Setup(**setup)).site.parent


def result_of(*command):
    done = subprocess.run(
        [sys.executable, *map(str, command)], stdout=subprocess.PIPE, check=False, timeout=7200
    )
    if done.returncode not in (0, 4, 5):  # 4 and 5 are verdicts
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def seconds_of(action, repeats=1):
    """The times of `repeats` calls."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return times
